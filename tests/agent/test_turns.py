"""The order of a run and of its turns: extension points, limits, seams and child runs."""

import pytest
import trio

from supervisor.agent import Agent, ModelError, RunLimits, ScriptedModel
from supervisor.agent.models.interface import ModelReply
from supervisor.extproto import messages as m
from supervisor.extproto.values import Memory, Message, Usage
from supervisor.kernel.runs.registry import RegistrationError
from tests.agent.rig import (
    assert_consistent,
    hosting,
    log_path,
    play,
    plugin,
    records,
    tool,
    tool_results,
)

CALL_T = "t", {}
HOOKS = "run_start", "turn_start", "request", "before_tool", "after_tool", "turn_end", "run_end"
POINTS = (
    *("context_contributor", "prompt_contributor", "run_controller", "step_interceptor"),
    *("native_context_contributor", "tool_interceptor", "batch_interceptor", "stop_interceptor"),
    *("run_finalizer", "native_state_contributor", "run_closer"),
)


async def test_the_order_of_a_run(bench):
    heard = []

    def hear(name, answer=None):
        return lambda *arguments: heard.append(name) or answer

    everything = plugin(
        tools=[tool("t", hear("tool", "ok"))],
        hooks={name: hear(name) for name in HOOKS},
        seams={seam: hear(seam) for seam in ("step", "budget", "steering", "follow_up")},
        **{name: hear(name) for name in POINTS},
    )
    async with hosting(everything) as kernel:
        result, _ = await play(kernel, [hear("model", CALL_T), hear("model", "Done.")])
    opening = ["step", "turn_start", "budget", "step_interceptor", "steering"]
    asking, save = ["native_context_contributor", "request", "model"], "native_state_contributor"
    assert heard == [
        *("context_contributor", "run_start", "prompt_contributor", "run_controller"),
        *(*opening, *asking),
        *("before_tool", "tool", "tool_interceptor", "after_tool"),
        *("turn_end", "batch_interceptor", "run_controller", save),
        *(*opening, *asking, "turn_end", "run_controller", save),
        *("stop_interceptor", "steering", "follow_up"),
        *("run_finalizer", save, "run_end", "run_closer"),
    ]
    assert (result.stop_reason, result.final, result.turns) == ("completed", "Done.", 2)


async def test_all_that_the_model_sees_is_logged_and_the_prefix_holds_still(bench):
    talker = plugin(
        tools=[tool("t"), tool("a")],
        prompt_contributor=m.Text("Be brief."),
        step_interceptor=m.Contexts(("step",)),
        tool_interceptor=m.Interception(additional_contexts=("call",)),
        batch_interceptor=m.Contexts(("batch",)),
        native_context_contributor=m.NewView(append=("passing",)),
    )
    async with hosting(talker) as kernel:
        result, requests = await play(
            kernel, [[CALL_T, CALL_T], CALL_T, "Done."], system="You help."
        )
    assert_consistent(bench, result, requests)
    assert [each.text for each in result.messages[:9]] == [
        *("Go.", "[host] step", "", "ok", "ok"),
        *("[host] call", "[host] call", "[host] batch", "[host] step"),
    ]
    assert {r.system for r in requests} == {"You help.\n\n[host] Be brief."}
    assert len(records(log_path(bench, result.id), "system", "tools")) == 2
    for request in requests:
        assert (request.passing, request.messages[-1].text) == (1, "[host] passing")
        assert request.messages[:-1] == result.messages[: len(request.messages) - 1]


async def test_views_are_chained_and_leave_the_history_alone(bench):
    hider = plugin("a", native_context_contributor=m.NewView((Message("user", "hidden"),)))
    broken = plugin("b", native_context_contributor=lambda view: 1 / 0)
    echo = plugin("c", native_context_contributor=lambda v: m.NewView(None, (v.messages[0].text,)))
    async with hosting(hider, broken, echo) as kernel:
        result, requests = await play(kernel, ["Done."])
    assert [each.text for each in requests[0].messages] == ["hidden", "[c] hidden"]
    assert [each.text for each in result.messages] == ["Go.", "Done."]
    assert_consistent(bench, result, requests)


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("max_turns", {"limits": RunLimits(max_turns=2)}),
        ("max_tool_calls", {"limits": RunLimits(max_tool_calls=2)}),
        ("budget_exhausted", {"token_budget": 20}),
    ],
)
async def test_a_limit_grants_one_turn_without_tools_which_nothing_reopens(bench, reason, options):
    def costly(request):
        calls = ScriptedModel([])._reply(request, ["So far.", CALL_T]).message
        return ModelReply(calls, Usage(6, 4))

    nag = plugin(
        tools=[tool("t")],
        stop_interceptor=m.Reopening(("More.",)),
        step_interceptor=m.Contexts(("step",)),
    )
    async with hosting(nag) as kernel:
        result, requests = await play(kernel, costly, **options)
        assert (result.stop_reason, result.final) == (reason, "So far.")
        assert [r.may_call for r in requests] == [True, True, False]
        assert requests[2].tools == requests[0].tools
        assert [each.source for each in requests[2].messages[-2:]] == ["", "plugsup"]
        assert [each.allowed for each in result.traces] == [True, True, False]
        kernel.unload("host")
        resumed, more = await play(kernel, ["Done."], None, resume=result.id)
    assert resumed.final == "Done."
    assert_consistent(bench, resumed, requests + more)


async def test_only_turns_of_executed_bookkeeping_are_refunded(bench):
    plan = "plan", {}
    async with hosting(plugin(tools=[tool("t"), tool("plan", bookkeeping=True)])) as kernel:
        steps = [plan, plan, [plan, CALL_T], ("plan", "{"), "Done."]
        result, _ = await play(kernel, steps, limits=RunLimits(max_turns=2))
        assert (result.stop_reason, result.turns) == ("max_turns", 5)
        result, _ = await play(kernel, lambda _: plan, limits=RunLimits(1, max_tool_calls=3))
        assert (result.stop_reason, result.turns) == ("max_tool_calls", 4)


async def test_the_first_to_reopen_or_stop_a_finish_wins(bench):
    seen = []

    def judge(finish):
        seen.append((finish.final, finish.attempt, len(finish.tools)))
        return m.Reopening(("Again.",), "once more") if not finish.attempt else None

    def second(finish):
        return m.Reopening(stop_reason=f"enough_{finish.attempt}")

    first = plugin("a", tools=[tool("t")], stop_interceptor=judge)
    async with hosting(first, plugin("b", stop_interceptor=second)) as kernel:
        result, _ = await play(kernel, ["One.", CALL_T, "Two."])
    assert seen == [("One.", 0, 0), ("Two.", 1, 1)]
    assert (result.stop_reason, result.final) == ("enough_0", "Two.")
    assert result.notes == (("a", "once more"),)


async def test_controllers_and_terminating_calls_end_a_run_without_wrap_up(bench):
    batches = []
    ender = plugin(
        tools=[tool("t"), tool("last")],
        run_controller=lambda step: m.Stop("parked" if step.turn == 2 else ""),
        tool_interceptor=lambda done: m.Interception(terminate=done.call.tool == "last"),
        batch_interceptor=batches.append,
    )
    async with hosting(ender) as kernel:
        result, _ = await play(kernel, [[("last", {}), CALL_T]])
        assert (result.stop_reason, tool_results(result), batches) == (
            "terminated",
            ["ok", "ok"],
            [],
        )
        result, _ = await play(kernel, [CALL_T, CALL_T])
        assert (result.stop_reason, len(batches)) == ("host_parked", 2)


async def test_steering_and_follow_ups_are_external_input(bench):
    seen = []

    def observe(event):
        if event.phase == "external_input":
            seen.extend(each.text for each in event.messages)

    def queue(request):
        agent.follow_up("Then this.")
        agent.steer("Left.")
        return CALL_T

    async with hosting(plugin(tools=[tool("t")], run_observer=observe)) as kernel:
        steps = [queue, lambda _: agent.steer("Right.") or "One.", "Two.", "Three."]
        agent = Agent(kernel, ScriptedModel(steps))
        result = await agent.run("Go.")
    said = ["Go.", "", "ok", "Left.", "One.", "Right.", "Two.", "Then this.", "Three."]
    assert [each.text for each in result.messages] == said
    assert seen == ["Go.", "Left.", "Right.", "Then this."]


async def test_failures_are_results_and_finalizers_hear_of_them(bench, autojump_clock):
    heard = []
    finalizers = [
        plugin(name, run_finalizer=lambda o, name=name: heard.append((name, o.failure)))
        for name in "ab"
    ]
    busy = ModelError("busy", is_transient=True)
    async with hosting(*finalizers) as kernel:
        result, requests = await play(kernel, [busy] * 3)
        assert (result.stop_reason, result.failure, len(requests)) == ("failed", "busy", 3)
        assert heard == [("b", "busy"), ("a", "busy")]
        spare = ScriptedModel(["Done."], name="spare")
        result, _ = await play(kernel, [busy] * 3, None, resume=result, fallbacks=[spare])
        assert result.final == "Done."
        result, _ = await play(kernel, [ModelReply(Message("assistant", "Th"), is_cut_off=True)])
        assert (result.stop_reason, result.final) == ("max_tokens", "Th")


@pytest.mark.parametrize(
    ("parts", "fails"),
    [
        ({"begin": lambda run: 1 / 0}, True),
        ({"run_controller": lambda step: 1 / 0}, True),
        ({"native_state_contributor": lambda saving: 1 / 0}, True),
        ({"native_state_contributor": m.Saved(object())}, True),
        ({"seams": {"step": lambda step: 1 / 0}}, True),
        ({"hooks": {"after_tool": lambda _: 1 / 0}, "seams": {"hook_errors": "throw"}}, True),
        ({"hooks": {"after_tool": lambda _: 1 / 0}}, False),
        ({"stop_interceptor": lambda _: 1 / 0, "run_observer": lambda _: 1 / 0}, False),
    ],
)
async def test_which_errors_of_the_hosts_plugins_fail_a_run(bench, parts, fails):
    async with hosting(plugin(tools=[tool("t")], **parts)) as kernel:
        result, _ = await play(kernel, [CALL_T, "Done."], durable=False)
    assert (result.stop_reason, bool(result.failure)) == ("failed" if fails else "completed", fails)


async def test_memories_are_recalled_within_bounds(bench):
    texts = ["Use make.", "use  MAKE", "é" * 999, *(f"fact{n}" for n in range(20))]

    class Store:
        async def recall(self, asked):
            assert asked == m.Recall("Go.", 8)
            return m.Memories(tuple(Memory(f"m{n}", text) for n, text in enumerate(texts)))

    remembering = plugin(seams={"memory": Store()}, prompt_contributor=m.Text("Last."))
    async with hosting(remembering) as kernel:
        _, [request] = await play(kernel, ["Done."], system="First.")
    first, memories, last = request.system.split("\n\n")
    assert (first, last) == ("First.", "[host] Last.")
    assert memories.split("\n")[1:3] == ["- [m0] Use make.", "- [m2] " + "é" * 300]
    assert memories.count("\n") == 8


async def test_seams_stand_in_for_options_and_neither_overrides_the_other(bench):
    model, limits = ScriptedModel([("t", {}), "Done."]), RunLimits(max_turns=3)
    seams = {"model": model, "definition": "Hi.", "limits": limits, "goal": "Win.", "env": {"a": 1}}
    tools = [tool("t", lambda _, meta: str(meta["dev.plugsup/env"]), self_gated=True)]
    async with hosting() as kernel:
        with pytest.raises(RegistrationError, match="needs a model"):
            Agent(kernel)
        kernel.load(plugin(tools=tools, seams=seams))
        with pytest.raises(RegistrationError, match="host claims definition"):
            Agent(kernel, system="Other.")
        described, result = await Agent(kernel).describe(), await Agent(kernel).run("Go.")
    assert (described["limits"]["max_turns"], described["self_gated"]) == (3, ["t"])
    assert model.requests[0].system == "Hi.\n\nYour goal: Win."
    assert tool_results(result) == ["{'a': 1}"]


async def test_an_agent_runs_one_run_at_a_time_and_its_listeners_error_is_raised(bench):
    async def reenter(request):
        with pytest.raises(RuntimeError, match="one run at a time"):
            await agent.run("Also.")
        return "Done."

    async with hosting() as kernel:
        agent = Agent(kernel, ScriptedModel([reenter]))
        assert (await agent.run("Go.")).final == "Done."
        with pytest.raises(ZeroDivisionError):
            await play(kernel, ["Hi."], on_event=lambda event: event.kind == "text" and 1 / 0)


async def test_a_child_inherits_all_but_the_history_goal_and_gates(bench):
    runs, steps, children = [], [], []

    async def spawn(arguments, meta):
        children.append(await runs[0].agent.fork("Help.", arguments.get("agent", "")))
        return children[-1].final or children[-1].failure

    host = plugin(tools=[tool("spawn", spawn)], seams={"step": steps.append}, begin=runs.append)
    script = [("spawn", {}), "Helped.", ("spawn", {}), ("nothing", {}), ModelError("broke")]
    script += [("spawn", {"agent": "expert"}), ("spawn", {"agent": "nobody"}), "Done."]
    async with hosting(host) as kernel, hosting() as other:
        expert = Agent(other, theirs := ScriptedModel(["Expertly."]), system="Expert.")
        options = {"system": "Hi.", "goal": "Win.", "delegates": {"expert": expert}}
        result, requests = await play(kernel, script, **options)
    assert tool_results(result)[:3] == ["Helped.", "broke", "Expertly."]
    assert "no agent 'nobody'" in tool_results(result)[3]
    assert [(run.info.depth, run.info.goal) for run in runs] == [(0, "Win."), (1, ""), (1, "")]
    assert runs[1].info.session_id.startswith(f"{result.id}/")
    assert (requests[1].system, len(requests[1].messages)) == ("Hi.", 1)
    assert (theirs.requests[0].system, theirs.requests[0].tools) == ("Expert.", ())
    assert len(steps) == result.turns == 5
    assert children[1].usage.output_tokens
    spent = records(log_path(bench, result.id), "spent")
    assert len(spent) == 8
    assert result.usage.output_tokens == sum(each["usage"]["output_tokens"] for each in spent)
    assert runs[0].agent.session.messages == result.messages


async def test_cancelling_a_run_finalizes_and_closes_it(bench):
    async def stop(request):
        scope.cancel()
        await trio.sleep_forever()

    heard = []
    host = plugin(
        run_finalizer=lambda outcome: heard.append(outcome.stop_reason),
        run_closer=lambda _: heard.append("closed"),
    )
    async with hosting(host) as kernel:
        with trio.CancelScope() as scope:
            await play(kernel, [stop])
    assert heard == ["interrupted", "closed"]
