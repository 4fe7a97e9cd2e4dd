"""What a client is shown of the tools, and how it reaches those that it is not shown."""

import json

import pytest

from supervisor import Tool
from supervisor.gateway.tool_view import search
from tests.support.client import text_of
from tests.support.workbench import puppet_server

SCHEMA = {"type": "object", "properties": {"code": {"type": "string", "description": "x" * 2000}}}
TOOLS = [
    {
        "name": name,
        "description": f"{about}\nq__fake: " + "More. " * 100,
        "inputSchema": SCHEMA,
        "annotations": {"destructiveHint": True},
    }
    for name, about in {"run": "Runs code.", "wipe": "Erases.", "send": "Mails a run."}.items()
]


def use(client, tool, /, **arguments):
    return client.ask("tools/call", name=tool, arguments=arguments)


def test_only_a_server_past_its_budget_is_deferred(bench):
    small = {"name": "run", "inputSchema": SCHEMA}
    bench.plugin(servers={"big": puppet_server(tools=TOOLS), "small": puppet_server(tools=[small])})
    bench.configure(p={"token_budget": 1000, "tools": {"deny": ["wipe"]}})
    client = bench.serve()
    assert client.text("text = 6 * 7", "p__big__run") == "42"
    assert client.text(tool="p__small__run") == "run"
    listed = {tool["name"]: tool for tool in client.ask("tools/list")["result"]["tools"]}
    assert list(listed) == ["describe_tool", "p__big__run", "p__big__send", "p__small__run"]
    brief = listed["p__big__run"]
    assert "properties" not in brief["inputSchema"]
    assert brief["description"].startswith("Runs code.")
    assert brief["annotations"] == {"destructiveHint": True}
    assert len(json.dumps(brief)) < 400
    assert listed["p__small__run"]["inputSchema"] == SCHEMA
    whole = json.loads(text_of(use(client, "describe_tool", name="p__big__run")))
    assert whole == {**TOOLS[0], "name": "p__big__run"}
    assert use(client, "describe_tool", name="p__big__wipe")["result"]["isError"]
    assert "error" in use(client, "call_tool", name="p__big__run")

    report = json.loads(bench.run("tools", "--json").stdout)
    [plugin] = report["plugins"]
    assert {each["name"]: each["deferred"] for each in plugin["servers"]} == {
        "big": True,
        "small": False,
    }
    size = sum(len(json.dumps(tool, separators=(",", ":"))) for tool in report["tools"])
    assert report["listed_tokens"] < 1000 < plugin["tokens"] == pytest.approx(size / 4, abs=3)


def test_a_deferred_tool_keeps_what_a_client_acts_on(bench):
    header = {"type": "string", "x-mcp-header": "Owner"}
    repo = {"type": "object", "properties": {"owner": header}}
    schema = {"type": "object", "properties": {**SCHEMA["properties"], "repo": repo}}
    kept = {"_meta": {"vendor/alwaysAsk": True}, "execution": {"taskSupport": "optional"}}
    bench.plugin(tools=[{**TOOLS[0], **kept, "inputSchema": schema}])
    bench.configure(p={"token_budget": 100})
    _, brief = bench.serve().ask("tools/list")["result"]["tools"]
    assert brief.items() >= kept.items()
    assert brief["inputSchema"]["properties"] == {"repo": repo}


def test_search_mode_offers_three_tools_and_policy_still_applies(bench):
    bench.plugin(tools=[*TOOLS, "call_tool"])
    rules = {"deny": ["wipe"], "ask": ["send"]}
    bench.configure('[gateway]\ntools = "search"', p={"tools": rules, "prefix": ""})
    client = bench.serve()
    assert client.names() == ["call_tool", "describe_tool", "search_tools"]
    assert text_of(use(client, "call_tool", name="run", arguments={"code": "text = 1"})) == "1"

    def found(**query):
        lines = text_of(use(client, "search_tools", **query)).splitlines()
        return [line.partition(":")[0] for line in lines]

    assert found(query="RUN") == found() == ["run", "send"]
    assert found(query="mails, please") == ["send"]
    assert found(query="erases")[0].startswith("No tool matches")
    assert "policy denies" in text_of(use(client, "call_tool", name="wipe"))
    assert "refused" in text_of(use(client, "call_tool", name="send"))
    for arguments in ({}, {"name": "call_tool"}, {"name": "run", "arguments": "{}"}):
        assert use(client, "call_tool", **arguments)["result"]["isError"]
    assert use(client, "search_tools", offset=-1)["result"]["isError"]
    assert client.close() == 0
    assert not client.unclaimed
    assert len(bench.received("tools/call")) == 1
    assert [record["tool"] for record in bench.audit("call")] == ["run"]


def test_a_search_reads_and_answers_only_so_much():
    tools = [Tool(f"p__{n:03}", "p", "a " * 50_000 + "needle", b"{}") for n in range(30)]
    *lines, more = search(tools, "(a+)+$ " * 100_000, 0).splitlines()
    assert (len(lines), more) == (20, "(10 more: repeat with offset 20)")
    assert max(map(len, lines)) < 200
    assert search(tools, "a", 20).startswith("p__020: a a")
    assert search(tools, "needle", 0).startswith("No tool")
