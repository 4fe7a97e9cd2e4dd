"""Validate a flow of the right shape: its structure, references, data flow and gates, in order."""

from collections.abc import Iterator
from typing import Any

from supervisor.bundle.diagnostics import quote
from supervisor.bundle.flows.dataflow import DataFlowChecker
from supervisor.bundle.flows.expressions import SchemaScope
from supervisor.bundle.flows.graph import FlowGraph, GraphNode
from supervisor.bundle.flows.values import FlowIssue, KnownReferences
from supervisor.bundle.limits import WorkBudget


def validate_flow(
    flow: dict[str, Any], known: KnownReferences, budget: WorkBudget
) -> list[FlowIssue]:
    """Return every issue of a document that passed `shape_issue`. Raises `OverBudget`."""
    graph = FlowGraph(flow, budget)
    issues = [*_structure_issues(graph), *_reference_issues(graph, known)]
    scope = None
    if graph.rank:
        checker = DataFlowChecker(flow, graph, known, budget)
        issues += checker.issues()
        scope = checker.gate_scope()
    return [*issues, *_gate_issues(flow.get("gates", []), scope)]


def _structure_issues(graph: FlowGraph) -> Iterator[FlowIssue]:
    for node in graph.nodes:
        if graph.by_id[node.id] is not node:
            message = f"the id {quote(node.id)} is taken; give each node its own"
            yield FlowIssue("duplicate-node-id", f"{node.path}.id", message)
    if not graph.rank:
        message = f"{quote(graph.start)} is no node; use a node's id"
        yield FlowIssue("missing-start", "start", message)
    for node in graph.nodes:
        for at, transition in node.transitions():
            if "goto" in transition and transition["goto"] not in graph.by_id:
                message = f"{quote(transition['goto'])} is no node; use a node's id"
                yield FlowIssue("unresolved-transition", at, message)
    for node in graph.nodes:
        if graph.rank and graph.by_id[node.id] is node and node.id not in graph.rank:
            message = f'no "goto" leads to {quote(node.id)} from the start; link it or remove it'
            yield FlowIssue("unreachable-node", node.path, message)


def _reference_issues(graph: FlowGraph, known: KnownReferences) -> Iterator[FlowIssue]:
    known_names = {"tool": known.tools, "agent": known.agents, "flow": known.flows}
    for node in graph.nodes:
        for kind, name, at in _references(node):
            if (names := known_names[kind]) is not None and name not in names:
                message = f"there is no {kind} {quote(name)}; name one that the host provides"
                yield FlowIssue("missing-reference", at, message)


def _references(node: GraphNode) -> Iterator[tuple[str, str, str]]:
    """Yield the kind, name and place of each tool, agent and other flow that a node refers to."""
    if "tool" in node.fields:
        yield "tool", node.fields["tool"], f"{node.path}.tool"
    for at, transition in node.transitions():
        if "handoff" in transition:
            yield "agent", transition["handoff"], at
    for index, choice in enumerate(node.fields.get("choices", ())):
        if "flow" in choice:
            yield "flow", choice["flow"]["flowId"], f"{node.path}.choices.{index}.flow.flowId"


def _gate_issues(gates: list[dict[str, Any]], scope: SchemaScope | None) -> Iterator[FlowIssue]:
    """Check the flow's "gates": its checks on its own outcome, unrelated to gate extensions."""
    seen = set()
    for index, gate in enumerate(gates):
        at = f"gates.{index}"
        if gate["id"] in seen:
            message = f"the id {quote(gate['id'])} is taken; give each gate its own"
            yield FlowIssue("invalid-gate", f"{at}.id", message)
        seen.add(gate["id"])
        if scope is None:
            continue
        if "when" in gate:
            yield from scope.predicate_issues(gate["when"], f"{at}.when")
        for number, path in enumerate(gate.get("inputs", ())):
            place = f"{at}.inputs.{number}"
            yield from scope.path_issues(path, "invalid-predicate-reference", place)
