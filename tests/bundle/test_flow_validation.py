"""The checks on a flow's graph, references and data flow."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from supervisor.bundle import LoadLimits
from supervisor.bundle.flows import KnownReferences, ToolSchemas, shape_issue, validate_flow
from supervisor.bundle.limits import OverBudget, WorkBudget

TEXT, COUNT = {"type": "string"}, {"type": "integer"}
END = {"end": "done"}
ALWAYS = {"op": "truthy", "value": {"literal": True}}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def exists(path):
    return {"op": "exists", "path": path}


def node(kind, name, targets, **fields):
    if kind == "collect":
        return {"kind": kind, "id": name, "next": {"goto": targets}, **fields}
    routes = [{"when": ALWAYS, "to": {"goto": target}} for target in targets]
    return {"kind": kind, "id": name, "routes": routes, **fields}


def say(name, template="Hi", to="", **fields):
    return node("reply", name, to, response={"template": template}, **fields)


def act(name, to="", **fields):
    return node("action", name, to, tool="t", **fields)


def collect(name, schema, to, **fields):
    return node("collect", name, to, schema=schema, **fields)


def issues(*nodes, known=None, **envelope):
    flow = {
        "name": "f",
        "description": "",
        "start": nodes[0]["id"],
        "nodes": list(nodes),
    } | envelope
    assert shape_issue(flow) is None
    found = validate_flow(flow, known or KnownReferences(), WorkBudget(LoadLimits().flow_steps))
    return [(issue.code, issue.path) for issue in found]


def visible(path, *nodes, **envelope):
    """Whether a last node "z", which the others lead to, may use the path."""
    found = issues(*nodes, say("z", f"${{{path}}}"), **envelope)
    assert found in ([], [("invalid-template", f"nodes.{len(nodes)}.response.template")])
    return not found


def test_issues_come_in_the_order_of_the_phases():
    first = act(
        "a",
        args={"x": {"path": "state.x"}, "y": {"template": "${}"}},
        routes=[{"when": exists("nowhere"), "to": {"goto": "gone"}}],
        next=END,
    )
    gate = {"id": "g", "kind": "judge", "severity": "advisory", "inputs": ["state"]}
    assert issues(
        first,
        say("a"),
        say("island", "${never.checked}"),
        known=KnownReferences(tools={}),
        outputSchema=record(["x"]),
        gates=[gate, gate | {"inputs": ["results.a", "results.island"]}],
    ) == [
        ("duplicate-node-id", "nodes.1.id"),
        ("unresolved-transition", "nodes.0.routes.0.to"),
        ("unreachable-node", "nodes.2"),
        ("missing-reference", "nodes.0.tool"),
        ("invalid-map-reference", "nodes.0.args.x.path"),
        ("invalid-template", "nodes.0.args.y.template"),
        ("invalid-predicate-reference", "nodes.0.routes.0.when.path"),
        ("incompatible-schema", "nodes.0.next"),
        ("invalid-gate", "gates.1.id"),
        ("invalid-predicate-reference", "gates.1.inputs.1"),
    ]


def test_a_missing_start_skips_reachability_and_data_flow():
    assert issues(say("a", "${bad}"), start="b") == [("missing-start", "start")]


def test_agents_and_flows_are_checked_only_against_known_references():
    choice = {"id": "c", "label": "C", "flow": {"flowId": "other", "cta": "Go"}}
    only = node("decide", "a", "", choices=[choice], otherwise={"handoff": "clerk"})
    assert issues(only) == issues(only, known=KnownReferences(None, ["clerk"], ["other"])) == []
    assert issues(only, known=KnownReferences(None, [], [])) == [
        ("missing-reference", "nodes.0.otherwise"),
        ("missing-reference", "nodes.0.choices.0.flow.flowId"),
    ]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        *[(p, True) for p in ["input", " input.name ", "input.free.a.0", "input.odd.x", "state"]],
        *[(p, True) for p in ["requestContext.any.thing", "input.maybe.x"]],
        *[(p, False) for p in ["input.other", "input.name.x", "input.list.0", "state.x", ""]],
        *[(p, False) for p in ["results", "results.a", "session.x", "input..name", "input.a-b"]],
    ],
)
def test_a_path_is_bad_only_when_that_is_provable(path, expected):
    maybe = {"type": ["object", "null"]}
    schema = record(name=TEXT, list={"type": "array"}, free={}, odd=True, maybe=maybe)
    assert visible(path, say("a", to="z"), inputSchema=schema) == expected


@pytest.mark.parametrize(
    ("template", "count"),
    [("{{x}}", 1), ("{{}}", 1), ("}} {{", 0), ("${ } ${bad}", 2), ("$5 {a} ${open", 0)],
)
def test_templates_take_only_dollar_placeholders(template, count):
    assert (
        issues(say("a", instructions=template))
        == [("invalid-template", "nodes.0.instructions")] * count
    )


def test_predicates_are_bounded_in_depth_and_number():
    def judged(when):
        return [code for code, _ in issues(say("a", routes=[{"when": when, "to": END}]))]

    def nested(depth):
        return exists("bad") if depth == 1 else {"op": "not", "arg": nested(depth - 1)}

    assert judged(nested(32)) == ["invalid-predicate-reference"]
    assert judged(nested(33)) == judged(nested(190)) == ["predicate-too-deep"]
    assert judged({"op": "and", "args": [ALWAYS] * 255}) == []
    assert judged({"op": "and", "args": [ALWAYS] * 256}) == ["predicate-too-deep"]


def test_collect_adds_its_assigned_fields_or_else_its_whole_schema():
    schema = record(name=TEXT, age=COUNT)
    assert visible("state.age", collect("a", schema, "z"))
    assigning = collect("a", schema, "z", assign={"state.who.name": "name"})
    assert visible("state.who.name", assigning)
    assert visible("results.a.age", assigning)
    assert not visible("state.age", assigning)
    assert not visible("state.who.name.x", assigning)
    assert issues(collect("a", schema, "a", assign={"x": "nick"})) == [
        ("invalid-map-reference", "nodes.0.assign.x")
    ]


def test_setting_a_field_on_an_open_object_leaves_only_that_field_known():
    assert visible("state.any", collect("a", {}, "z"))
    nodes = collect("a", {}, "b"), act("b", "z", bind="out")
    assert visible("state.out.any", *nodes)
    assert not visible("state.any", *nodes)


def test_goto_data_adds_nothing_to_state():
    assert not visible("state.x", say("a", next={"goto": "z", "data": {"x": 1}}))


def test_a_join_unites_only_predecessors_already_visited():
    fork = say("a", to="bc"), act("b", "z", bind="p.left"), act("c", "z", bind="p.right")
    assert visible("state.p.left", *fork)
    assert visible("state.p.right", *fork)
    assert not visible("state.p.other", *fork)
    assert visible("state.p.other", *fork[:2], act("c", "z", bind="p"))
    assert visible("state.late", say("a", to="bz"), act("b", "z", bind="late"))
    assert not visible("state.late", say("a", to="zb"), act("b", "z", bind="late"))


def test_arguments_see_incoming_state_while_routes_see_the_nodes_own_writes():
    paths = ["state.out", "results.a"]
    routes = [{"when": exists(path), "to": END} for path in paths]
    args = {f"n{index}": {"path": path} for index, path in enumerate(paths)}
    assert issues(act("a", "", bind="out", args=args, routes=routes)) == [
        ("invalid-map-reference", "nodes.0.args.n0.path"),
        ("invalid-map-reference", "nodes.0.args.n1.path"),
    ]


def test_gates_see_every_result_and_the_incoming_state_of_the_last_node():
    inputs = ["results.a", "results.b", "state.first", "state.last"]
    gate = {"id": "g", "kind": "judge", "severity": "blocking", "inputs": inputs}
    assert issues(act("a", "b", bind="first"), act("b", bind="last"), gates=[gate]) == [
        ("invalid-predicate-reference", "gates.0.inputs.3")
    ]


@pytest.mark.parametrize(
    ("argument", "wanted", "fits"),
    [
        ({"value": 1.5}, COUNT, True),
        ({"value": True}, COUNT, False),
        ({"value": None}, {"type": ["string", "integer"]}, True),
        ({"template": "1"}, TEXT, True),
        ({"template": "1"}, COUNT, False),
        ({"value": {"a": "x"}}, record(["a"], a=TEXT), True),
        ({"value": {"a": 1}}, record(a=TEXT), False),
        ({"value": {}}, record(["a"]), False),
        ({"path": "requestContext.x"}, record(["a"]), True),
        ({"path": "${input.tags}"}, {"type": "array", "items": TEXT}, True),
        ({"path": "input.tags"}, {"type": "array", "items": COUNT}, False),
    ],
)
def test_arguments_are_compared_with_the_tools_input(argument, wanted, fits):
    found = issues(
        act("a", args={"x": argument}),
        known=KnownReferences({"t": ToolSchemas(input=record(["x"], x=wanted))}),
        inputSchema=record(tags={"type": "array", "items": TEXT}),
    )
    assert found == [("incompatible-schema", "nodes.0.args")] * (not fits)


def test_a_tools_output_schema_shapes_its_result_and_its_binding():
    known = KnownReferences({"t": ToolSchemas(input=record(["x"]), output=record(due=TEXT))})
    for root in ("state.out", "results.a"):
        assert visible(f"{root}.due", act("a", "z", bind="out"), known=known)
        assert not visible(f"{root}.late", act("a", "z", bind="out"), known=known)


def test_state_must_fit_the_output_schema_wherever_the_flow_does_not_go_on():
    nodes = say("a", to="b", next="stay"), collect("b", record(x=TEXT), "c"), say("c", next=END)
    assert issues(*nodes, outputSchema=record(["x"])) == [("incompatible-schema", "nodes.0.next")]
    assert issues(*nodes, outputSchema=record(x=COUNT)) == [("incompatible-schema", "nodes.2.next")]


def test_a_result_needs_a_path_that_visits_no_node_twice():
    assert not visible("results.b", say("a", to="bz"), act("b"))
    assert not visible("results.b", say("a", to="h"), say("h", to="bz"), act("b", "h"))
    assert visible("results.b", say("a", to="hb"), say("h", to="bz"), act("b", "h"))


@settings(max_examples=200)
@given(st.lists(st.lists(st.sampled_from("abcdef"), max_size=3), min_size=6, max_size=6))
def test_results_agree_with_trying_every_path(targets):
    edges = dict(zip("abcdef", targets, strict=True))
    order, trails = ["a"], ["a"]
    for name in order:
        order += [target for target in dict.fromkeys(edges[name]) if target not in order]
    for trail in trails:
        trails += [trail + target for target in edges[trail[-1]] if target not in trail]
    args = {name: {"path": f"results.{name}"} for name in edges}
    refused = {path for _, path in issues(*(act(n, to, args=args) for n, to in edges.items()))}
    for rank, here in enumerate(order):
        for name in edges:
            expected = name in order[:rank] and any(t[-1] == here and name in t for t in trails)
            assert (f"nodes.{'abcdef'.index(here)}.args.{name}.path" not in refused) == expected


def test_long_chains_of_forks_and_deep_state_paths_are_valid():
    nodes = [act("first", ["n0"], bind="x")]
    for n in range(1000):
        nodes.append(say(f"n{n}", "${results.first}", to=[f"l{n}", f"r{n}"]))
        nodes += [say(f"{side}{n}", to=[f"n{n + 1}"]) for side in "lr"]
    assert issues(*nodes, say("n1000", "${state.x}")) == []
    deep = "k." * 5000 + "k"
    fork = act("a", "bc", bind=deep), say("b", to="z"), say("c", to="z")
    assert visible(f"state.{deep}", *fork)


def test_unclosed_openings_in_a_template_are_plain_text():
    assert issues(say("a", "${{" * 300_000)) == []


def test_joins_that_grow_quadratically_run_out_of_budget():
    def joins(size):
        wide = record(**{f"f{n}": TEXT for n in range(size)})
        forks = [say(f"n{n}", to=["z"]) for n in range(size)]
        fan = say("b", to=[fork["id"] for fork in forks])
        return issues(collect("a", wide, "b"), fan, *forks, say("z"))

    assert joins(50) == []
    with pytest.raises(OverBudget):
        joins(1000)
