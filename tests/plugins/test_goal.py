"""The bundled plugin `goal`."""

import json

import pytest

from supervisor import open_kernel
from supervisor.agent import Agent, ScriptedModel
from supervisor.kit.plugsup import Refused
from tests.plugins.rig import (
    configure,
    killing,
    load_module,
    messages_from,
    play,
    results,
    spawn,
    tools,
)

lifecycle = load_module("goal", "lifecycle")
DONE = "All is well.\n**status: done**\n\n"
NO_BUDGETS = {"token_budget": 0, "time_budget_ms": 0}


def revise(goal):
    return "update_goal", {"goal": goal, "reason": "é" * 2000}


async def test_nudges_stalls_and_revisions(bench):
    configure(bench, goal={"options": {"revisable": True}})
    async with open_kernel(bundled=["goal", "subagent"]) as kernel:
        result, (request,) = await play(kernel, ["No goal, no nudge."])
        assert (result.stop_reason, tools(request)) == ("completed", {"spawn_subagent"})
        assert not await kernel.list_tools()

        steps = ["STATUS: DONE\nbut not last", "Two.", "STATUS: BLOCKED"]
        result, requests = await play(kernel, steps, goal="Ship it.")
        assert result.stop_reason == "completed"
        assert "Ship it." in requests[0].system
        assert ["Ship it." in nudge for nudge in messages_from("goal", result)] == [False, True]

        result, _ = await play(kernel, ["Same.", killing(kernel, "goal", "Same.")], goal="Ship it.")
        assert result.stop_reason == "goal_stalled"

        # A call restarts the count of idle nudges, and a child has no goal.
        steps = ["1", "2", "3", spawn(), "The child's.", "4", "5", "6", "7"]
        stalled, requests = await play(kernel, steps, goal="Ship it.")
        assert (stalled.stop_reason, len(requests)) == ("goal_stalled", len(steps))
        assert "Ship it." not in requests[4].system

        steps = ["7", revise("Ship it."), revise("Test it."), "8", DONE]
        revised, requests = await play(kernel, steps, resume=stalled.id)
        assert (revised.stop_reason, revised.goal) == ("completed", "Test it.")
        assert results(revised)[-2:] == ["That is the goal already.", "The goal is revised."]
        assert ["Test it." in each.system for each in requests] == [False] * 3 + [True] * 2
        assert "Test it." in messages_from("goal", revised)[-1]
        _, requests = await play(kernel, [DONE], resume=stalled.id)
        assert "Test it." in requests[0].system


async def test_the_lifecycle(bench):
    options = {"goal": "Ship it.", "lifecycle": True, "token_budget": 1}
    configure(bench, goal={"options": options})
    async with open_kernel(bundled=["goal", "subagent"]) as kernel:

        async def command(action, **more):
            agent, commands = Agent(kernel, ScriptedModel([])), {"goal": {"action": action, **more}}
            return await agent.run(resume=first.id, commands=commands, control_only=True)

        async def stop_reason():
            return (await play(kernel, [], resume=first.id))[0].stop_reason

        first, requests = await play(kernel, [spawn(), "No goal here."])
        assert first.stop_reason == await stop_reason() == "goal_budget_limited"
        assert tools(requests[0]) == {"get_goal", "spawn_subagent"}
        spent = (await command("get")).replies["goal"]
        assert spent["tokens_used"] == first.usage.input_tokens + first.usage.output_tokens
        assert spent["time_used_ms"] > 0
        assert (await command("resume")).stop_reason == "failed"

        paused = (await command("pause", reason="lunch")).replies["goal"]
        assert paused == {**spent, "state": "paused", "reason": "lunch"}
        assert await stop_reason() == "goal_paused"

        await command("resume", token_budget=10**6)
        steps = [("get_goal", {}), killing(kernel, "goal", "STATUS: BLOCKED")]
        blocked, _ = await play(kernel, steps, resume=first.id)
        assert json.loads(results(blocked)[-1])["state"] == "active"
        assert blocked.traces[0].bookkeeping
        more = blocked.usage.input_tokens + blocked.usage.output_tokens
        assert (await command("get")).replies["goal"]["tokens_used"] == spent["tokens_used"] + more

        assert (await play(kernel, [DONE], resume=first.id))[0].stop_reason == "completed"
        assert await stop_reason() == "goal_complete"
        created = (await command("create")).replies["goal"]
        assert (created["state"], created["tokens_used"]) == ("active", 0)
        await command("drop")
        assert await stop_reason() == "goal_dropped"


@pytest.mark.parametrize(
    ("state", "command", "why"),
    [
        ("active", {"action": "create"}, "needs complete or dropped"),
        ("complete", {"action": "resume"}, "the goal is complete"),
        ("dropped", {"action": "pause"}, "the goal is dropped"),
        ("paused", {"action": "resume", "time_budget_ms": 5}, "spent"),
        ("paused", {"action": "resume", "token_budget": -1}, "whole number"),
        ("active", {"action": "pause", "token_budget": 1}, "takes no token_budget"),
        ("active", {"action": ["get"]}, "needs an action"),
        ("active", "pause", "needs an action"),
    ],
)
def test_a_refused_command_changes_nothing(state, command, why):
    record = {**lifecycle.new_record(NO_BUDGETS), "state": state, "time_used_ms": 5}
    before = dict(record)
    with pytest.raises(Refused, match=why):
        lifecycle.apply_command(record, command, NO_BUDGETS)
    assert record == before


def test_time_counts_only_while_active():
    record = lifecycle.new_record({**NO_BUDGETS, "time_budget_ms": 10})
    for action, is_spent in (("pause", False), ("resume", True)):
        lifecycle.apply_command(record, {"action": action}, NO_BUDGETS)
        lifecycle.charge(record, 0, 10)
        assert lifecycle.is_spent(record) is is_spent
