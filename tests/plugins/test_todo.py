"""The bundled plugin `todo`."""

import pytest

from supervisor import Caller, open_kernel
from supervisor.kit.plugsup import Refused
from tests.plugins.rig import configure, killing, load_module, messages_from, play, results, spawn
from tests.support.crashing import kill_and_await_restart

plan = load_module("todo", "plan")


def item(id, status="pending", **more):
    return {"id": id, "content": f"do {id}", "status": status, **more}


def update(*items):
    return "update_plan", {"items": items}


def patch(action, id, status="pending"):
    return "patch_plan", {"operations": [{"action": action, "id": id, "item": item(id, status)}]}


def shown(request):
    last = request.messages[-1]
    return last.text if last.source == "todo" and "Your plan:" in last.text else ""


async def test_the_plan_through_a_kill_a_child_and_a_resume(bench):
    configure(bench, todo={"options": {"check_completion": True, "max_completion_nudges": 1}})
    async with open_kernel(bundled=["todo", "subagent"]) as kernel:
        steps = [
            update(item("a", "in_progress"), item("b")),
            killing(kernel, "todo", patch("replace", "a", "completed")),
            spawn(),
            "The child has nothing to finish.",
            "Too early.",
            "Still too early.",
        ]
        first, requests = await play(kernel, steps)
        assert first.stop_reason == "todo_incomplete"
        assert [bool(shown(each)) for each in requests] == [False, True, True, False, True, True]
        assert shown(requests[-1]).endswith("- [completed] a: do a\n- [pending] b: do b")
        assert results(first)[:2] == ["The plan is updated."] * 2
        assert [trace.bookkeeping for trace in first.traces] == [True, True, False]
        (nudge,) = messages_from("todo", first)
        assert "pending or in progress" in nudge

        steps = [patch("replace", "b", "blocked"), "Blocked."]
        second, resumed = await play(kernel, steps, resume=first.id)
        assert shown(resumed[0]) == shown(requests[-1])
        assert second.stop_reason == "completed"

        _, unrelated = await play(kernel, ["Hello."])
        assert not shown(unrelated[0])


async def test_calls_since_the_last_checkpoint_come_from_the_log(bench):
    async with open_kernel(bundled=["todo"]) as kernel:
        first, _ = await play(kernel, [update(item("a")), "An open item is no bar by default."])
        assert first.stop_reason == "completed"
        steps = [patch("add", "b"), patch("add", "b", "blocked"), patch("remove", "a"), "Done."]
        await play(kernel, steps, resume=first.id)
        # As a crash before the later checkpoints would leave it.
        (log,) = (each for each in bench.state.rglob("*.jsonl") if first.id in str(each))
        lines = log.read_text().splitlines(keepends=True)
        saves = [line for line in lines if '"record":"saved"' in line]
        assert len(saves) == 3
        log.write_text("".join(line for line in lines if line not in saves[1:]))
        _, requests = await play(kernel, ["Done."], resume=first.id)
        assert shown(requests[0]).endswith("Your plan:\n- [pending] b: do b")

        # Under the gateway the tools answer with it, for each connection.
        await kernel.call_tool(*update(item("a")), caller=Caller("one"))
        await kill_and_await_restart(kernel, "todo")
        one = await kernel.call_tool(*patch("add", "b"), caller=Caller("one"))
        two = await kernel.call_tool(*patch("add", "b"), caller=Caller("two"))
        assert one.text == "Your plan:\n- [pending] a: do a\n- [pending] b: do b"
        assert two.text == "Your plan:\n- [pending] b: do b"


@pytest.mark.parametrize(
    ("operation", "why"),
    [
        ({"action": "add", "id": "a", "item": item("a")}, "already"),
        ({"action": "remove", "id": "z"}, "not in the plan"),
        ({"action": "replace", "id": "a"}, "give an item"),
        ({"action": "replace", "id": "a", "item": item("c")}, "another id"),
        ({"action": "add", "id": "c", "item": item("c", "in_progress")}, "Only one"),
        ({"action": "add", "id": "c", "item": item("c", content=" \n")}, "blank"),
        ({"action": "add", "id": "é" * 33, "item": item("")}, "64 bytes"),
    ],
)
def test_a_patch_is_all_or_nothing(operation, why):
    before = plan.from_items([item("a", "in_progress"), item("b")])
    good = {"action": "remove", "id": "b"}
    with pytest.raises(Refused, match=why):
        plan.apply_operations(before, [good, operation])
    assert len(before["items"]) == 2
    assert len(plan.apply_operations(before, [good])["items"]) == 1


def test_old_completed_items_become_a_count():
    current = plan.from_items([item(str(n), "completed") for n in range(7)])
    current = plan.apply_operations(current, patch("add", "7", "completed")[1]["operations"])
    assert [each["id"] for each in current["items"]] == list("34567")
    assert "(3 completed earlier)" in plan.render(current)


def test_a_full_plan_is_bounded_and_shows_the_active_item():
    items = [item(str(n), content="€" * 99, phase="x\n" * 200) for n in range(128)]
    items[-1]["status"] = "in_progress"
    full = plan.from_items(items)
    assert full["items"][0]["content"] == "€" * 53
    text = plan.render(full)
    assert len(text.encode()) <= 2000
    assert text.splitlines()[-2].startswith("- [in_progress] 127: ")
    assert text.endswith("(123 more not shown)")
    with pytest.raises(Refused, match="128 items"):
        plan.apply_operations(full, patch("add", "more")[1]["operations"])
    with pytest.raises(Refused, match="twice"):
        plan.from_items([item("a"), item("a")])
