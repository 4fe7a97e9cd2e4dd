"""The format of a flow's JSON."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from supervisor.bundle.flows import KnownReferences, shape_issue, validate_flow
from supervisor.bundle.limits import WorkBudget

REMOVED = object()
WHEN = {
    "op": "or",
    "args": [
        {"op": "lte", "left": {"path": "state.size"}, "right": {"literal": None}},
        {"op": "notIn", "value": {"literal": ""}, "set": ["", 1, True, None]},
        {"op": "not", "arg": {"op": "falsy", "value": {"path": "${input.x}"}}},
        {"op": "exists", "path": "results.ask.size"},
    ],
}
CHOICE = {
    "id": "c",
    "label": "C",
    "description": "",
    "url": "",
    "flow": {"flowId": "f", "cta": "Go"},
}
EVERYTHING = {
    "name": "order",
    "description": "",
    "start": "ask",
    "inputSchema": {"anything": None},
    "outputSchema": {"type": "object", "properties": {"size": {"type": "number"}}, "required": []},
    "nodes": [
        {
            "kind": "collect",
            "id": "ask",
            "schema": {"type": "object", "properties": {"size": {"type": "integer"}}},
            "ask": "",
            "instructions": "",
            "required": ["size"],
            "verbatimFields": [],
            "assign": {"size": "size"},
            "resolvers": [
                {"field": "size", "kind": "enum_check", "values": ["s"]},
                {"field": "size", "kind": "range", "min": 0, "max": 1.5},
                {"field": "size", "kind": "jsonpath", "path": "input.size"},
            ],
            "maxTurns": 3,
            "choices": [CHOICE],
            "next": {"goto": "buy", "data": {"any": None}},
        },
        {
            "kind": "action",
            "id": "buy",
            "tool": "builder",
            "args": {"a": {"value": None}, "b": {"template": "t"}, "c": {"path": "state.size"}},
            "bind": "state.order",
            "approval": True,
            "routes": [{"when": WHEN, "to": {"goto": "sure"}, "whenSource": "small"}],
            "next": {"handoff": "clerk", "reason": ""},
        },
        {
            "kind": "decide",
            "id": "sure",
            "schema": {},
            "otherwise": {"escalate": "unsure"},
            "confirmGate": {"onConfirm": {"goto": "bye"}, "onDecline": "stay"},
        },
        {"kind": "reply", "id": "bye", "response": {"template": "Bye"}, "next": {"end": "done"}},
    ],
    "gates": [
        {"id": "g", "kind": "predicate", "severity": "blocking", "when": copy.deepcopy(WHEN)},
        {"id": "h", "kind": "judge", "severity": "advisory", "inputs": ["state"], "rubric": "r"},
    ],
}


def changed(path, value):
    holder = flow = copy.deepcopy(EVERYTHING)
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in parents:
        holder = holder[key]
    if value is REMOVED:
        del holder[last]
    else:
        holder[last] = value
    return flow


def paths(value, prefix=""):
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield f"{prefix}{key}"
            yield from paths(member, f"{prefix}{key}.")


def test_a_flow_that_uses_every_field_is_valid():
    assert shape_issue(EVERYTHING) is None
    assert validate_flow(EVERYTHING, KnownReferences(), WorkBudget(1000)) == []


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("name", ""),
        ("gates", None),
        ("inputSchema", True),
        ("nodes.0.ask", None),
        *[("nodes.0.maxTurns", value) for value in (0, 1.5, True, "3")],
        ("nodes.0.assign.size", 1),
        ("nodes.0.resolvers.0.values", []),
        ("nodes.0.resolvers.1.min", False),
        ("nodes.0.choices.0.flow.cta", ""),
        ("nodes.0.next", "buy"),
        ("nodes.0.next", {"goto": "buy", "end": "both"}),
        ("nodes.0.next", {"kind": "reply", "id": "inline", "generate": True}),
        ("nodes.0.next.data", []),
        ("nodes.1.approval", False),
        ("nodes.1.args.a", {"value": 1, "path": "state"}),
        ("nodes.1.routes.0.when", "the order is small"),
        ("nodes.1.routes.0.when.args", []),
        ("nodes.1.routes.0.when.args.0.right.literal", []),
        ("nodes.1.routes.0.when.args.1.set", []),
        ("nodes.3.response.template", ""),
        ("nodes.3.next.end", ""),
        ("gates.0.severity", "fatal"),
        ("gates.1.inputs", []),
    ],
)
def test_a_wrong_shape_is_reported_where_it_is(path, value):
    issue = shape_issue(changed(path, value))
    assert (issue.code, issue.path) == ("flow-schema-invalid", path)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("description", REMOVED),
        ("extra", 1),
        ("nodes.0.kind", "wait"),
        ("nodes.0.routes", []),
        ("nodes.0.resolvers.1.values", ["a"]),
        ("nodes.1.routes.0.when.op", "xor"),
        ("nodes.2.next", "stay"),
        ("nodes.2.confirmGate.onDecline", REMOVED),
        ("nodes.3.generate", True),
        ("nodes.3.response", REMOVED),
        ("gates.0.rubric", "r"),
    ],
)
def test_a_missing_or_foreign_key_is_reported_at_its_object(path, value):
    parent, _, key = path.rpartition(".")
    issue = shape_issue(changed(path, value))
    assert issue.path == parent
    assert key in issue.message


@settings(max_examples=500)
@given(
    st.sampled_from(list(paths(EVERYTHING))),
    st.sampled_from(
        [REMOVED, None, True, 0, 10**300, "", "stay", "missing", [], [{}], {}, {"a": []}]
    ),
)
def test_whatever_passes_the_shape_check_can_be_validated(path, value):
    flow = changed(path, value)
    if shape_issue(flow) is None:
        assert all(issue.path for issue in validate_flow(flow, KnownReferences(), WorkBudget(1000)))
