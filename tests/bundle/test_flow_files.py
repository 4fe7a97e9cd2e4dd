"""How a plugin's flow files are found, skipped and limited."""

import json

import pytest

from supervisor.bundle.flow_files import Flow

PATH = "flows/a.flow.json"


def rules(plugin):
    return [diagnostic.rule for diagnostic in plugin.diagnostics]


def test_flow_files_directly_under_flows_load_in_file_order(builder):
    plugin = builder.load(
        {
            "flows/b é.flow.json": "\ufeff" + json.dumps(builder.flow("alpha")) + "\r\n",
            PATH: builder.flow("omega"),
            "flows/notes.json": "{",
            "flows/deeper/c.flow.json": "{",
        }
    )
    assert plugin.flows == (
        Flow("omega", "", PATH, builder.flow("omega")),
        Flow("alpha", "", "flows/b é.flow.json", builder.flow("alpha")),
    )
    assert plugin.diagnostics == ()


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"name": float("nan")}, "flow-invalid-json"),
        ({"name": "\ud800"}, "flow-invalid-json"),
        ({"version": 1}, "flow-schema-invalid"),
        ({"start": "b"}, "missing-start"),
    ],
)
def test_a_bad_flow_is_skipped_alone(builder, change, rule):
    plugin = builder.load(
        {PATH: builder.flow() | change, "flows/b.flow.json": builder.flow("good")}
    )
    assert [flow.name for flow in plugin.flows] == ["good"]
    assert builder.problems(plugin) == [("flows", rule, PATH)]


@pytest.mark.parametrize(
    ("tool", "host_tools", "loads"),
    [
        ("anything", None, True),
        ("anything", [], False),
        ("listed", ["listed"], True),
        ("good", [], True),
        ("broken", [], False),
        ("good__find", [], False),
        ("good__find", ["good__find"], True),
    ],
)
def test_a_tool_is_listed_or_is_a_valid_server(memory, tool, host_tools, loads):
    config = memory.mcp(good={"type": "stdio", "command": "a"}, broken={})
    files = {"mcp.json": config, PATH: memory.flow(kind="action", tool=tool)}
    plugin = memory.load(files, host_tools=host_tools)
    assert len(plugin.flows) == loads
    assert rules(plugin)[1:] == ["missing-reference"] * (not loads)


def test_a_missing_reference_is_reported_ahead_of_earlier_issues(memory):
    files = {PATH: memory.flow(kind="action", tool="t", next={"goto": "b"})}
    assert rules(memory.load(files)) == ["unresolved-transition"]
    [diagnostic] = memory.load(files, host_tools=[]).diagnostics
    assert diagnostic.rule == "missing-reference"
    assert "nodes.0.tool" in diagnostic.message


def test_a_flow_that_is_too_costly_to_validate_is_skipped_alone(memory):
    costly = memory.flow(kind="action", tool="t", bind="a." * 100 + "b")
    files = {PATH: costly, "flows/b.flow.json": memory.flow()}
    assert len(memory.load(files).flows) == 2
    plugin = memory.load(files, flow_steps=100)
    assert (len(plugin.flows), rules(plugin)) == (1, ["flow-invalid"])


def test_a_bug_in_the_validator_costs_only_the_flow_and_is_logged(memory, monkeypatch, caplog):
    monkeypatch.setattr("supervisor.bundle.flows.validate_flow", lambda *_: 1 / 0)
    plugin = memory.load({PATH: memory.flow()})
    assert rules(plugin) == ["flow-invalid"]
    assert "a bug in plugsup" in plugin.diagnostics[0].message
    assert "ZeroDivisionError" in caplog.text
    assert "flow_files.py" in caplog.text


@pytest.mark.parametrize("limit", [{"flows": 2}, {"all_flow_bytes": 280}, {"all_flow_steps": 4}])
def test_flows_are_bounded_across_a_plugin(memory, limit):
    flow = memory.flow(kind="action", tool="t", bind="b")
    files = {f"flows/{name}.flow.json": flow for name in "abcd"}
    assert len(memory.load(files).flows) == 4
    plugin = memory.load(files, **limit)
    assert (len(plugin.flows), memory.problems(plugin)) == (
        2,
        [("flows", "limit-exceeded", "flows")],
    )
