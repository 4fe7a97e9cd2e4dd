"""Paths, predicates, templates, mappings, resolvers and the confirm classifier."""

import pytest

from supervisor.agent.flows.conditions import holds
from supervisor.agent.flows.context import NODE_WORK
from supervisor.agent.flows.resolvers import confirm_branch, is_verbatim, run_resolver
from supervisor.agent.flows.scope import MISSING, FlowScope, with_value, within_limits
from supervisor.bundle.limits import OverBudget, WorkBudget

SHARED = {"a": [1, "é"]}
STATE = {"null": None, "one": 1, "list": [], "shared": SHARED, "twin": {"a": [1, "é"]}, "s": "${x}"}
GONE = {"path": "state.gone"}


def scope(**more):
    results = {"none": None, "same": SHARED}
    roots = {"input": None, "state": STATE | more, "results": results, "requestContext": {}}
    return FlowScope(roots, WorkBudget(NODE_WORK))


def operand(value):
    return value if isinstance(value, dict) else {"literal": value}


def at(path):
    return {"path": path}


def test_comparisons_coerce_nothing():
    for left, right, true in [
        (1, 1.0, "eq lte gte"),
        (True, 1, "ne"),
        (False, True, "ne"),
        ("1", 1, "ne"),
        (None, at("state.null"), "eq"),
        (None, 0, "ne"),
        (1, 2.5, "ne lt lte"),
        ("b", "a", "ne gt gte"),
        (GONE, 1, ""),
        (GONE, GONE, ""),
        (at("state.shared"), at("${results.same}"), "eq"),
        (at("state.shared"), at("state.twin"), "ne"),
        (at("state.shared.a.0"), at("state.one"), "eq lte gte"),
    ]:
        sides = {"left": operand(left), "right": operand(right)}
        ops = ("eq", "ne", "lt", "lte", "gt", "gte")
        assert [op for op in ops if holds({"op": op, **sides}, scope())] == true.split(), sides


def test_each_other_predicate_has_its_opposite():
    def both(op, opposite, **fields):
        result = holds({"op": op, **fields}, scope())
        assert holds({"op": opposite, **fields}, scope()) is not result
        assert holds({"op": "not", "arg": {"op": op, **fields}}, scope()) is not result
        return result

    assert not any(both("truthy", "falsy", value=operand(v)) for v in (GONE, None, False, 0, ""))
    assert all(both("truthy", "falsy", value=operand(v)) for v in (at("state.list"), "0", -1))
    assert [
        both("in", "notIn", value=operand(v), set=[1, None]) for v in (1, None, True, GONE)
    ] == [*(True, True, False, False)]
    assert all(both("exists", "notExists", path=p) for p in ("state.null", "state.shared.a.1"))
    absent = "input", "results.none", "state.shared.a.2", "state.s.0", "state.list." + "9" * 5000
    assert not any(both("exists", "notExists", path=path) for path in absent)
    yes, no = ({"op": op, "path": "state"} for op in ("exists", "notExists"))
    assert [holds({"op": op, "args": [yes, no]}, scope()) for op in ("and", "or")] == [False, True]


def test_a_template_is_filled_in_one_pass():
    template = "${ state.s }|${state.null}|${state.gone}|${state.shared}|${state.one} ${open"
    assert scope().render(template) == '${x}|||{"a":[1,"é"]}|1 ${open'


def test_a_mapping_keeps_types_and_leaves_out_what_is_missing():
    mapping = {
        "a": {"value": None},
        "b": {"template": "${state.one}"},
        "c": at("state.shared"),
        "d": GONE,
        "e": at("${state.one}"),
    }
    assert scope().arguments(mapping) == {"a": None, "b": "1", "c": SHARED}


def test_a_write_creates_its_path_and_changes_nothing_in_place():
    state = with_value(STATE, "${state.shared.a.0}", 2, WorkBudget(1000))
    state = with_value(state, "one.deep.er", 3, WorkBudget(1000))
    assert (state["shared"], state["one"]) == ({"a": [2, "é"]}, {"deep": {"er": 3}})
    assert (SHARED, STATE["one"]) == ({"a": [1, "é"]}, 1)


def test_size_and_work_are_bounded():
    wide = deep = []
    for level in range(300):
        wide, deep = [wide, wide], [deep]
        assert level not in (10, 40) or within_limits(wide) is (level == 10)
        assert level not in (100, 299) or within_limits(deep) is (level == 100)
    large = scope(text="x" * 10**6)
    assert len(large.render("${state.text}" * 2)) == 2 * 10**6
    with pytest.raises(OverBudget):
        large.render("${state.text}" * 10**4)


def test_resolvers():
    def named(message, *values):
        return sorted(run_resolver({"kind": "enum_check", "values": values}, message, scope()))

    assert named("the RED one", "Red", "redwood") == ["Red"]
    assert named("bored", "red") == named("re", "red") == named("abc", "ab") == []
    assert named("reddish", "red") == ["red"]
    assert named("on Tue", "tuesday", "thursday") == ["tuesday"]
    assert named("red or blue", "red", "blue") == ["blue", "red"]
    assert named("in c++, please", "C++", "Go") == ["C++"]
    assert named("cafe\u0301 it is", "Café") == ["Café"]
    assert named("Extra large", "large", "extra large") == ["extra large"]
    for message, result in {
        "3, I said 3.": [3],
        "1,000 or 1,001": [1000],
        "3-5": [3, 5],
        "-2.5 and -6": [-2.5],
        "room B12 " + "9" * 5000: [],
    }.items():
        assert run_resolver({"kind": "range", "min": -5, "max": 1000}, message, scope()) == result
    paths = "state.one", "state.null", "results.same"
    assert [run_resolver({"kind": "jsonpath", "path": p}, "", scope()) for p in paths] == [
        [1],
        [],
        [],
    ]
    assert all(is_verbatim(value, "Ab 12") for value in ("aB", 12, 12.0, True, ["x"]))
    assert not any(is_verbatim(value, "Ab 12") for value in ("abc", 13))
    assert scope().get("state.gone") is MISSING


def test_a_no_beats_a_question_which_beats_a_yes():
    for branch, messages in {
        "onDecline": ["No", "yes, but wait", "ok don\u2019t", "cancel?", "n"],
        "onAmbiguous": ["ok?", "is it ok", "well now then yes", "yesterday", "nothing", "..."],
        "onConfirm": ["YES!", "oh well, ok", "y", "Confirm it now"],
    }.items():
        assert {message: confirm_branch(message) for message in messages} == dict.fromkeys(
            messages, branch
        )
