"""Fuzz the loading and validation of a flow's file."""

import json
from pathlib import Path

import supervisor.bundle.flows  # noqa: F401 (imported now, so that its coverage is followed)
from supervisor.bundle import MemoryFileSystem, load_agent_plugin
from tests.fuzz.manifests import STANDARD, check_diagnostic

EXAMPLE = Path(__file__).parents[2] / "examples/library/flows/book-room.flow.json"
SCHEMA = {"type": "object", "properties": {"n": {"type": "number"}, "o": {"items": {}}}}
LESS = {"op": "lt", "left": {"path": "state.n"}, "right": {"literal": 3}}
AMONG = {"op": "in", "value": {"path": "${input.n}"}, "set": [1, "a", None]}
TEST = {"op": "or", "args": [LESS, {"op": "not", "arg": AMONG}, {"op": "exists", "path": "state"}]}
NODES = [
    {
        "kind": "collect",
        "id": "a",
        "schema": SCHEMA,
        "required": ["n"],
        "assign": {"state.n": "n"},
        "resolvers": [{"kind": "jsonpath", "field": "n", "path": "input.n"}],
        "maxTurns": 2,
        "next": {"goto": "b", "data": {"k": 1}},
    },
    {
        "kind": "action",
        "id": "b",
        "tool": "t",
        "args": {"x": {"path": "results.a.n"}, "y": {"template": "${state.n}"}, "z": {"value": []}},
        "bind": "r.s",
        "routes": [{"when": TEST, "to": {"goto": "d"}}],
        "next": {"goto": "c"},
    },
    {
        "kind": "decide",
        "id": "c",
        "choices": [{"id": "i", "label": "l", "flow": {"flowId": "f", "cta": "go"}}],
        "confirmGate": {"onConfirm": {"goto": "a"}, "onDecline": {"handoff": "h"}},
        "otherwise": {"goto": "d"},
    },
    {"kind": "reply", "id": "d", "response": {"template": "${state.r.s}"}, "next": {"end": "ok"}},
]
GATES = [
    {"id": "g", "kind": "predicate", "severity": "blocking", "when": LESS},
    {"id": "h", "kind": "judge", "severity": "advisory", "inputs": ["results.b"]},
]
FLOW = {"name": "f", "description": "", "start": "a", "nodes": NODES, "gates": GATES}
FLOW |= {"inputSchema": SCHEMA, "outputSchema": {"type": "object", "required": ["n"]}}
SEEDS = [json.dumps(flow).encode() for flow in (FLOW, json.loads(EXAMPLE.read_text()))]
WORDS = ["state.", "results.", "requestContext", ".n", "${state}", "{{", "}}", "stay", "escalate"]


def check(data):
    if not (flow := _load(data)):
        return False
    definition = flow.definition
    assert definition == json.loads(data.decode("utf-8-sig"))
    assert _load(json.dumps(definition, indent=1 if len(data) < 4000 else None))
    nodes = {node["id"]: node for node in definition["nodes"]}
    assert len(nodes) == len(definition["nodes"])
    reached = [definition["start"]]
    for name in reached:
        node = nodes[name]
        moves = [node.get("next"), node.get("otherwise"), *node.get("confirmGate", {}).values()]
        moves += [route["to"] for route in node.get("routes", ())]
        reached += {m["goto"] for m in moves if isinstance(m, dict) and "goto" in m} - {*reached}
    assert set(reached) == set(nodes)
    return True


def _load(data):
    files = {"/p/plugin.json": json.dumps(STANDARD), "/p/flows/f.flow.json": data}
    plugin = load_agent_plugin(MemoryFileSystem(files), "/p")
    assert len(plugin.flows) + len(plugin.diagnostics) == 1
    for diagnostic in plugin.diagnostics:
        check_diagnostic(diagnostic)
        # The loader's word for an exception that it caught.
        assert not diagnostic.message.startswith("Validation failed")
    return plugin.flows[0] if plugin.flows else None
