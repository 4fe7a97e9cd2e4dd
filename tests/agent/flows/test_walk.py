"""The four kinds of node, transitions, failures, gates and the journal."""

import json

import pytest

from supervisor.agent.flows.store import ActionResult
from supervisor.agent.flows.walk import APOLOGY
from supervisor.agent.models.interface import ModelError
from supervisor.agent.models.scripted import ScriptedModel
from tests.agent.flows.sketch import (
    COLOURS,
    END,
    FakeRuntime,
    Killed,
    act,
    confirm,
    flow,
    gather,
    go,
    say,
)

SIZE = {"field": "size", "kind": "range", "min": 1, "max": 9}


def answer(**fields):
    return "answer", fields


def when(path, to):
    return {"when": {"op": "truthy", "value": {"path": path}}, "to": to}


def test_resolvers_complete_a_collect_without_a_model():
    ask = gather("c", "colour", "size", next=go("r"), resolvers=[COLOURS, SIZE])
    turn = FakeRuntime(flow(ask, say("r", "${state.colour} ${results.c.size}")))
    assert turn().said == ("What should I put for colour, size?",)
    assert turn("red or blue, 4").question == "What should I put for colour?"
    assert turn("no idea").status == "waiting"
    last = turn("blue, 5")
    assert (last.said, last.reason, last.outcome) == (("blue 4",), "done", "passed")
    assert b"blue" not in turn.stored


def test_the_model_gets_the_remainder_and_may_not_invent_a_verbatim_field():
    model = ScriptedModel(
        [["prose", answer(name="Bob", colour="green", note=" ")], '```{"name": "ann"}```']
    )
    more = {"verbatimFields": ["name"], "assign": {"who.name": "name", "state.c": "colour"}}
    ask = gather("c", "colour", "name", "note", next=go("r"), resolvers=[COLOURS], **more)
    ask |= {"required": ["colour", "name"], "ask": "Who?", "instructions": "For ${input.shop}."}
    turn = FakeRuntime(flow(ask, say("r", "${state}")), model=model, input={"shop": "us"})
    assert turn("red or blue for Ann").said == ("Who?",)
    assert json.loads(turn("red, Ann").said[0]) == {
        "shop": "us",
        "who": {"name": "ann"},
        "c": "red",
    }
    first = model.requests[0]
    assert list(first.tools[0]["inputSchema"]["properties"]) == ["name", "note"]
    assert first.system.endswith("For us.")


def test_a_run_that_lacks_a_model_keeps_its_message_for_one():
    turn = FakeRuntime(flow(gather("c", "name", maxTurns=1)))
    stopped = turn("Ann")
    assert (stopped.status, stopped.error) == ("interrupted", 'node "c" needs a model')
    turn.model = ScriptedModel([answer(name="Ann")])
    assert turn().outcome == "passed"


def test_a_collect_escalates_beyond_its_turns_and_then_hands_off():
    turn = FakeRuntime(flow(gather("c", "colour", resolvers=[COLOURS], maxTurns=2)))
    assert [turn(text).status for text in ("a", "b", "red")] == ["waiting", "waiting", "escalated"]
    last = turn(approve=True)
    assert (last.status, last.agent) == ("handed_off", "human")


def test_a_path_fills_a_field_before_any_message():
    resolver = {"field": "id", "kind": "jsonpath", "path": "input.user.id"}
    definition = flow(gather("c", "id", resolvers=[resolver]))
    assert FakeRuntime(definition, input={"user": {"id": 7}})().status == "ended"
    assert FakeRuntime(definition)().status == "waiting"


def test_a_declining_message_goes_on_to_correct_the_collect():
    turn = FakeRuntime(
        flow(
            gather("c", "colour", "size", next=go("r"), resolvers=[COLOURS, SIZE]),
            say("r", "${state.colour} ${state.size}?", go("sure")),
            confirm("sure", {"handoff": "shop", "reason": "sold"}, go("c")),
        )
    )
    said = [turn(text).said for text in ("yes, red 3", "how much?", "no, blue", "no")]
    assert said == [("red 3?",), (), ("blue 3?",), ("blue 3?",)]
    last = turn("ok")
    assert (last.agent, last.reason, last.outcome) == ("shop", "sold", "")


def test_a_decide_with_choices_waits_and_takes_the_first_true_route():
    choices = [{"id": "a", "label": "A"}]
    routes = [when("results.d.a", go("r", via="route")), when("results.d.a", END)]
    decide = {"kind": "decide", "id": "d", "schema": {}, "choices": choices, "routes": routes}
    model = ScriptedModel([answer(a=False), answer(a=True), "Hello."])
    generate = {"kind": "reply", "id": "r", "generate": True, "instructions": "${state}"}
    turn = FakeRuntime(flow(decide, generate), model=model)
    assert turn().choices == turn("neither").choices == tuple(choices)
    assert turn("A").said == ("Hello.",)
    last = model.requests[-1]
    assert last.system.endswith('{"via":"route"}')
    assert ([each.text for each in last.messages], last.tools) == (["neither", "A"], ())


def test_staying_runs_the_node_again_and_uses_up_the_message():
    poll = act("a", "stay", routes=[when("requestContext.ready", go("sure"))])
    turn = FakeRuntime(flow(poll, confirm("sure", END, END)))
    assert turn().status == turn("yes", ready=True).status == "waiting"
    assert (turn("yes").status, len(turn.calls)) == ("ended", 2)


def test_an_approval_is_for_one_call_as_it_was_shown():
    args = {"to": {"path": "requestContext.to"}}
    nodes = act("a", go("b"), args=args, approval=True), act("b", args=args, approval=True)
    turn = FakeRuntime(flow(*nodes))
    assert turn(to="x").question == "run {'to': 'x'}?"
    assert (turn(approve=True, to="y").question, turn.calls) == ("run {'to': 'y'}?", [])
    assert (turn(approve=True, to="y").status, len(turn.calls)) == ("approval", 1)
    last = turn(approve=False)
    assert (last.status, last.said, len(turn.calls)) == ("declined", (), 1)


def test_a_recoverable_error_asks_again_and_keeps_the_count():
    ask = gather("c", "colour", next=go("a"), resolvers=[COLOURS], ask="Which?", maxTurns=2)
    turn = FakeRuntime(flow(ask, act("a")), [ActionResult("recoverable", "Sold out.")] * 2)
    assert turn("red").said == turn("blue").said == ("Sold out.", "Which?")
    assert turn("red").status == "escalated"


def test_a_collect_before_the_last_wait_is_not_returned_to():
    ask = gather("c", "colour", next=go("sure"), resolvers=[COLOURS])
    turn = FakeRuntime(
        flow(ask, confirm("sure", go("a"), END), act("a")), [ActionResult("recoverable", "x")]
    )
    turn("red")
    assert turn("yes").reason == "error_degraded"


@pytest.mark.parametrize(
    ("then", "status"), [({"escalate": "help"}, "escalated"), (go("a"), "ended"), ("stay", "ended")]
)
def test_a_failure_runs_the_escalate_node_and_no_other(then, status):
    nodes = act("a", go("escalate")), say("escalate", "Calling someone.", then)
    turn = FakeRuntime(flow(*nodes), [ActionResult("failed", "boom")])
    last = turn()
    assert (last.said, last.status) == ((APOLOGY, "Calling someone."), status)
    assert (last.error, len(turn.calls)) == ('node "a": boom', 1)
    assert last.is_failure is (last.reason == "error_degraded") is (status == "ended")


@pytest.mark.parametrize("step", [ModelError("down"), "no JSON"])
def test_a_model_that_fails_degrades_the_flow(step):
    decide = {"kind": "decide", "id": "d", "schema": {}, "otherwise": END}
    assert FakeRuntime(flow(decide), model=ScriptedModel([step]))().reason == "error_degraded"


def test_the_third_use_of_an_edge_jumps_to_the_escalate_node_once():
    def looping(then):
        loop = say("r", "again", go("r"), routes=[when("input.never", go("escalate"))])
        return FakeRuntime(flow(loop, say("escalate", "out", then)))()

    assert looping(END).said == ("again", "again", "again", APOLOGY, "out")
    assert looping(END).outcome == "passed"
    assert looping(go("r")).reason == "error_degraded"
    assert FakeRuntime(flow(say("r", "again", go("r"))))().reason == "error_degraded"


def test_steps_output_state_and_model_calls_are_bounded():
    def chain(count, node, **options):
        nodes = [node(f"n{i}", go(f"n{i + 1}")) for i in range(count)]
        return FakeRuntime(flow(*nodes, say(f"n{count}", ".")), **options)().error

    def hop(id, to):
        return {"kind": "decide", "id": id, "otherwise": to}

    def shout(id, to):
        return say(id, "${input.text}", to)

    def double(id, to):
        resolver = {"field": "all", "kind": "jsonpath", "path": "state"}
        return gather(id, "all", next=to, resolvers=[resolver], assign={id: "all"})

    def write(id, to):
        return {"kind": "reply", "id": id, "generate": True, "next": to}

    text, model = {"text": "x" * 100_000}, ScriptedModel(lambda request: "Hi.")
    for node, fine, excessive, options, message in [
        (hop, 500, 501, {}, "500 steps"),
        (shout, 2, 3, {"input": text}, "would say over"),
        (double, 2, 40, {"input": text}, "values would pass"),
        (write, 2, 51, {"model": model}, "asked the model 50 times"),
    ]:
        assert not chain(fine, node, **options)
        assert message in chain(excessive, node, **options)


def test_every_gate_runs_and_one_that_cannot_fails_the_flow():
    def verdicts(severity, path, model):
        gates = [
            {"id": "p", "kind": "predicate", "severity": severity, "when": when(path, END)["when"]},
            {"id": "j", "kind": "judge", "severity": "advisory", "inputs": ["results.a.n"]},
        ]
        last = FakeRuntime(flow(act("a"), gates=gates), model=model, input={"secret": 1})("private")
        return last.outcome, [gate["passed"] for gate in last.gates]

    judge = ScriptedModel(lambda request: answer(**{"pass": False, "reason": "thin"}))
    assert verdicts("blocking", "input.secret", judge) == ("passed", [True, False])
    assert verdicts("advisory", "input.none", judge) == ("passed", [False, False])
    assert verdicts("blocking", "input.none", judge) == ("failed-verification", [False, False])
    assert [each.text for each in judge.requests[0].messages] == ['{"results.a.n":1}']
    for broken in (None, ScriptedModel([answer(**{"pass": "yes"})]), ScriptedModel([])):
        assert verdicts("advisory", "input.secret", broken) == ("failed-verification", [True, None])


def test_a_kill_before_any_save_repeats_no_call():
    nodes = [act(name, go(to), args={"id": {"value": name}}) for name, to in ("ab", "br")]
    endings = []
    for fatal in range(1, 9):
        turn = FakeRuntime(flow(*nodes, say("r", "${results.a.n}${results.b.n}")))
        turn.fatal_save = fatal
        with pytest.raises(Killed):
            turn()
        last = turn()
        endings.append(("".join(call["id"] for call in turn.calls), *last.said))
        assert ("unknown" in last.error) is (last.said == (APOLOGY,))
    completed = "ab", "12"
    assert endings == [
        completed,
        completed,
        ("a", APOLOGY),
        completed,
        completed,
        ("ab", APOLOGY),
        completed,
        completed,
    ]
