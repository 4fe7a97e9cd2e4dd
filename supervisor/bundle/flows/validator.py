"""The phases of validation, in the order that their issues are reported."""

from collections.abc import Iterator
from typing import Any

from supervisor.bundle.diagnostics import quote
from supervisor.bundle.flows.dataflow import DataFlowChecker
from supervisor.bundle.flows.expressions import SchemaScope
from supervisor.bundle.flows.graph import FlowGraph
from supervisor.bundle.flows.issues import FlowIssue
from supervisor.bundle.flows.references import KnownReferences
from supervisor.bundle.limits import WorkBudget


def validate_flow(
    flow: dict[str, Any], catalogue: KnownReferences, budget: WorkBudget
) -> list[FlowIssue]:
    """Return every issue of a document that passed `shape_issue`. Raises `OverBudget`."""
    graph = FlowGraph(flow, budget)
    issues = [*_structure_issues(graph), *_reference_issues(graph, catalogue)]
    scope = None
    if graph.rank:
        data = DataFlowChecker(flow, graph, catalogue, budget)
        issues += data.issues()
        scope = data.gate_scope()
    return [*issues, *_gate_issues(flow.get("gates", []), scope)]


def _structure_issues(graph: FlowGraph) -> Iterator[FlowIssue]:
    for node in graph.nodes:
        if graph.by_id[node.id] is not node:
            message = f"the id {quote(node.id)} is taken; give each node its own"
            yield FlowIssue("duplicate-node-id", f"{node.path}.id", message)
    if not graph.rank:
        yield FlowIssue(
            "missing-start", "start", f"{quote(graph.start)} is no node; use a node's id"
        )
    for node in graph.nodes:
        for at, transition in node.transitions():
            if "goto" in transition and transition["goto"] not in graph.by_id:
                message = f"{quote(transition['goto'])} is no node; use a node's id"
                yield FlowIssue("unresolved-transition", at, message)
    for node in graph.nodes:
        if graph.rank and graph.by_id[node.id] is node and node.id not in graph.rank:
            message = f'no "goto" leads to {quote(node.id)} from the start; link it or remove it'
            yield FlowIssue("unreachable-node", node.path, message)


def _reference_issues(graph: FlowGraph, catalogue: KnownReferences) -> Iterator[FlowIssue]:
    known = {"tool": catalogue.tools, "agent": catalogue.agents, "flow": catalogue.flows}
    for node in graph.nodes:
        choices = enumerate(node.fields.get("choices", ()))
        for noun, at, name in (
            ("tool", f"{node.path}.tool", node.fields.get("tool")),
            *(("agent", at, move.get("handoff")) for at, move in node.transitions()),
            *(
                ("flow", f"{node.path}.choices.{index}.flow.flowId", choice["flow"]["flowId"])
                for index, choice in choices
                if "flow" in choice
            ),
        ):
            if name is not None and (names := known[noun]) is not None and name not in names:
                message = f"there is no {noun} {quote(name)}; name one that the host provides"
                yield FlowIssue("missing-reference", at, message)


def _gate_issues(gates: list[dict[str, Any]], scope: SchemaScope | None) -> Iterator[FlowIssue]:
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
        for place, path in enumerate(gate.get("inputs", ())):
            yield from scope.path_issues(
                path, "invalid-predicate-reference", f"{at}.inputs.{place}"
            )
