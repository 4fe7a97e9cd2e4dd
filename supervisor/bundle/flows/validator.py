"""Validate a flow of the right shape: its structure, references, data flow and gates, in order."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

from supervisor.bundle.diagnostics import quote
from supervisor.bundle.flows import schemas
from supervisor.bundle.flows.expressions import BadPath, SchemaScope, unwrap_path
from supervisor.bundle.flows.graph import FlowGraph, GraphNode
from supervisor.bundle.flows.schemas import Missing, Schema, conflicts, object_of, with_field
from supervisor.bundle.flows.values import FlowIssue, KnownReferences, child_path
from supervisor.bundle.limits import WorkBudget


def validate_flow(
    flow: dict[str, Any], known: KnownReferences, budget: WorkBudget
) -> list[FlowIssue]:
    """Return every issue of a document that passed `shape_issue`. Raises `OverBudget`."""
    graph = FlowGraph(flow, budget)
    issues = [*_structure_issues(graph), *_reference_issues(graph, known)]
    scope = None
    if graph.rank:
        checker = _DataFlowChecker(flow, graph, known, budget)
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


class _DataFlowChecker:
    """Checks that each node reads only data that exists by the time it runs. The start must exist.

    The reachable nodes are visited once each, in breadth-first order. The schema of the state that
    enters a node is the union of the states that leave its predecessors, as far as those have been
    visited: an edge back to an earlier node adds nothing. The node's own writes then extend it.
    """

    def __init__(
        self, flow: dict[str, Any], graph: FlowGraph, known: KnownReferences, budget: WorkBudget
    ) -> None:
        self._input_schema = flow.get("inputSchema")
        self._output_schema = flow.get("outputSchema")
        self._graph = graph
        self._known = known
        self._budget = budget
        self._state_after: dict[str, Schema] = {}
        self._last_incoming: Schema = None

    def issues(self) -> Iterator[FlowIssue]:
        """Check what each node reads, and then the state wherever the flow can be left."""
        nodes = [self._graph.by_id[name] for name in self._graph.rank]
        for node in nodes:
            yield from self._visit(node)
        message = 'the state here conflicts with "outputSchema"; set what that requires first'
        for node in nodes:
            exits = [at for at, transition in node.transitions() if "goto" not in transition]
            if exits and conflicts(self._state_after[node.id], self._output_schema, self._budget):
                yield from (FlowIssue("incompatible-schema", at, message) for at in exits)

    def gate_scope(self) -> SchemaScope:
        """What the flow's "gates" may read. This is only valid once `issues` is exhausted."""
        return SchemaScope(self._input_schema, self._last_incoming, self._result_of, self._budget)

    def _visit(self, node: GraphNode) -> Iterator[FlowIssue]:
        states = [self._state_after[name] for name in self._graph.visited_predecessors(node.id)]
        incoming = reduce(partial(schemas.join, budget=self._budget), states or [object_of({})])
        self._last_incoming = incoming
        if "args" in node.fields:
            yield from self._argument_issues(node, self._scope(node, incoming, has_run=False))
        self._state_after[node.id], assignment_issues = self._apply_writes(node, incoming)
        yield from assignment_issues
        scope = self._scope(node, self._state_after[node.id], has_run=True)
        for index, route in enumerate(node.fields.get("routes", ())):
            yield from scope.predicate_issues(route["when"], f"{node.path}.routes.{index}.when")
        response = node.fields.get("response", {}).get("template", "")
        yield from scope.template_issues(response, f"{node.path}.response.template")
        for key in ("instructions", "ask"):
            yield from scope.template_issues(node.fields.get(key, ""), f"{node.path}.{key}")

    def _scope(self, node: GraphNode, state: Schema, *, has_run: bool) -> SchemaScope:
        """What `node` may read: the results of earlier nodes, and its own once it has run."""
        is_available = {node.id: has_run}

        def result_of(name: str) -> Schema | Missing:
            schema = self._result_of(name)
            if isinstance(schema, Missing):
                return schema
            if name not in is_available:
                is_available[name] = self._graph.comes_before(name, node.id)
            return schema if is_available[name] else Missing()

        return SchemaScope(self._input_schema, state, result_of, self._budget)

    def _result_of(self, name: str) -> Schema | Missing:
        node = self._graph.by_id.get(name)
        if node is None or node.fields["kind"] == "reply":
            return Missing()
        if "tool" in node.fields:
            return self._known.schemas_of(node.fields["tool"]).output
        return node.fields.get("schema")

    def _argument_issues(self, node: GraphNode, scope: SchemaScope) -> Iterator[FlowIssue]:
        supplied: dict[str, Schema] = {}
        for name, source in node.fields["args"].items():
            at = child_path(f"{node.path}.args", name)
            if "value" in source:
                supplied[name] = schemas.schema_of_literal(source["value"])
            elif "template" in source:
                supplied[name] = {"type": "string"}
                yield from scope.template_issues(source["template"], f"{at}.template")
            elif isinstance(resolved := scope.resolve(source["path"]), BadPath):
                supplied[name] = None
                yield FlowIssue("invalid-map-reference", f"{at}.path", resolved.message)
            else:
                supplied[name] = resolved
        tool = node.fields["tool"]
        if conflicts(object_of(supplied), self._known.schemas_of(tool).input, self._budget):
            message = f"give the arguments that {quote(tool)} requires, in the types it takes"
            yield FlowIssue("incompatible-schema", f"{node.path}.args", message)

    def _apply_writes(self, node: GraphNode, state: Schema) -> tuple[Schema, list[FlowIssue]]:
        """Return the state's schema after the node has written to it, and any bad assignments."""
        fields, issues = node.fields, []
        if "bind" in fields:
            output = self._known.schemas_of(fields["tool"]).output
            bound = schemas.OPEN_OBJECT if output is None else output
            state = with_field(state, _state_path(fields["bind"]), bound, self._budget)
        elif "assign" in fields:
            for target, source in fields["assign"].items():
                segments = unwrap_path(source).split(".")
                assigned = schemas.schema_at(fields["schema"], segments, self._budget)
                if isinstance(assigned, Missing):
                    message = f"{quote(source)} is not in this node's schema; name a field of it"
                    at = child_path(f"{node.path}.assign", target)
                    issues.append(FlowIssue("invalid-map-reference", at, message))
                    assigned = None
                state = with_field(state, _state_path(target), assigned, self._budget)
        elif fields["kind"] == "collect":
            state = schemas.join(state, fields["schema"], self._budget)
        return state, issues


def _state_path(written: str) -> list[str]:
    return unwrap_path(written).removeprefix("state.").split(".")
