"""Infer what each node can see, visiting the reachable ones once, and check what it refers to."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

from supervisor.bundle.diagnostics import quote
from supervisor.bundle.flows.expressions import BadPath, SchemaScope, unwrap_path
from supervisor.bundle.flows.graph import FlowGraph, GraphNode
from supervisor.bundle.flows.issues import FlowIssue, child_path
from supervisor.bundle.flows.references import KnownReferences
from supervisor.bundle.flows.schemas import (
    MISSING,
    OPEN_OBJECT,
    Missing,
    Schema,
    conflicts,
    join,
    object_of,
    schema_at,
    schema_of_literal,
    with_field,
)
from supervisor.bundle.limits import WorkBudget


class DataFlowChecker:
    """One pass over a flow whose start exists. `gate_scope` is valid once `issues` is used up."""

    def __init__(
        self, flow: dict[str, Any], graph: FlowGraph, catalogue: KnownReferences, budget: WorkBudget
    ) -> None:
        self._flow = flow
        self._graph = graph
        self._catalogue = catalogue
        self._budget = budget
        self._outgoing: dict[str, Schema] = {}
        self._last_incoming: Schema = None

    def issues(self) -> Iterator[FlowIssue]:
        nodes = [self._graph.by_id[name] for name in self._graph.rank]
        for node in nodes:
            yield from self._visit(node)
        for node in nodes:
            yield from self._output_issues(node)

    def gate_scope(self) -> SchemaScope:
        return SchemaScope(
            self._flow.get("inputSchema"), self._last_incoming, self._result, self._budget
        )

    def _visit(self, node: GraphNode) -> Iterator[FlowIssue]:
        states = [self._outgoing[name] for name in self._graph.visited_predecessors(node.id)]
        incoming = reduce(partial(join, budget=self._budget), states or [object_of({})])
        self._last_incoming = incoming
        yield from self._argument_issues(node, self._scope(node, incoming, own_result=False))
        self._outgoing[node.id], assignment_issues = self._after_writes(node, incoming)
        yield from assignment_issues
        scope = self._scope(node, self._outgoing[node.id], own_result=True)
        for index, route in enumerate(node.fields.get("routes", ())):
            yield from scope.predicate_issues(route["when"], f"{node.path}.routes.{index}.when")
        for key, template in (
            ("response.template", node.fields.get("response", {}).get("template", "")),
            ("instructions", node.fields.get("instructions", "")),
            ("ask", node.fields.get("ask", "")),
        ):
            yield from scope.template_issues(template, f"{node.path}.{key}")

    def _scope(self, node: GraphNode, state: Schema, *, own_result: bool) -> SchemaScope:
        known = {node.id: own_result}

        def result(name: str) -> Schema | Missing:
            if isinstance(schema := self._result(name), str):
                return MISSING
            if name not in known:
                known[name] = self._graph.comes_before(name, node.id)
            return schema if known[name] else MISSING

        return SchemaScope(self._flow.get("inputSchema"), state, result, self._budget)

    def _result(self, name: str) -> Schema | Missing:
        node = self._graph.by_id.get(name)
        if node is None or not node.has_result:
            return MISSING
        if "tool" in node.fields:
            return self._catalogue.schemas_of(node.fields["tool"]).output
        return node.fields.get("schema")

    def _argument_issues(self, node: GraphNode, scope: SchemaScope) -> Iterator[FlowIssue]:
        if "args" not in node.fields:
            return
        at = f"{node.path}.args"
        supplied: dict[str, Schema] = {}
        for name, source in node.fields["args"].items():
            if "value" in source:
                supplied[name] = schema_of_literal(source["value"])
            elif "template" in source:
                supplied[name] = {"type": "string"}
                yield from scope.template_issues(
                    source["template"], f"{child_path(at, name)}.template"
                )
            elif isinstance(found := scope.resolve(source["path"]), BadPath):
                supplied[name] = None
                yield FlowIssue(
                    "invalid-map-reference", f"{child_path(at, name)}.path", found.message
                )
            else:
                supplied[name] = found
        tool = node.fields["tool"]
        if conflicts(object_of(supplied), self._catalogue.schemas_of(tool).input, self._budget):
            message = f"give the arguments that {quote(tool)} requires, in the types it takes"
            yield FlowIssue("incompatible-schema", at, message)

    def _after_writes(self, node: GraphNode, state: Schema) -> tuple[Schema, list[FlowIssue]]:
        fields, issues = node.fields, []
        if "bind" in fields:
            output = self._catalogue.schemas_of(fields["tool"]).output
            bound = OPEN_OBJECT if output is None else output
            state = with_field(state, _state_path(fields["bind"]), bound, self._budget)
        elif "assign" in fields:
            for target, source in fields["assign"].items():
                found = schema_at(fields["schema"], unwrap_path(source).split("."), self._budget)
                if isinstance(found, str):
                    message = f"{quote(source)} is not in this node's schema; name a field of it"
                    at = child_path(f"{node.path}.assign", target)
                    issues.append(FlowIssue("invalid-map-reference", at, message))
                    found = None
                state = with_field(state, _state_path(target), found, self._budget)
        elif fields["kind"] == "collect":
            state = join(state, fields["schema"], self._budget)
        return state, issues

    def _output_issues(self, node: GraphNode) -> Iterator[FlowIssue]:
        exits = [at for at, transition in node.transitions() if "goto" not in transition]
        wanted = self._flow.get("outputSchema")
        if exits and conflicts(self._outgoing[node.id], wanted, self._budget):
            message = 'the state here conflicts with "outputSchema"; set what that requires first'
            yield from (FlowIssue("incompatible-schema", at, message) for at in exits)


def _state_path(written: str) -> list[str]:
    return unwrap_path(written).removeprefix("state.").split(".")
