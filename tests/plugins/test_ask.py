"""The bundled plugin `ask`."""

from supervisor import open_kernel
from tests.plugins.rig import killing, play, spawn, tools


def only_children(tool, arguments):
    return None if tool.name == "spawn_subagent" else "no"


async def test_a_question_parks_the_run_until_it_is_answered(bench):
    async with open_kernel(bundled=["ask", "subagent"]) as kernel:
        assert not await kernel.list_tools()
        _, (nobody_there,) = await play(kernel, ["Done."])
        assert "ask" not in tools(nobody_there)

        options = [{"label": " "}, *[{"label": "€" * 99, "description": "d" * 300}] * 9]
        question = "ask", {"question": "€" * 999, "options": options, "multi": True}
        steps = [spawn(), "Help.", ("ask", {"question": " \n"}), killing(kernel, "ask", question)]
        parked, requests = await play(kernel, steps, can_park=True, policy=only_children)
        assert ["ask" in tools(each) for each in requests[:2]] == [True, False]
        assert [trace.error for trace in parked.traces] == [False, True, False]
        assert parked.stop_reason == "parked"
        assert (parked.question.question, parked.question.multi) == ("€" * 666, True)
        choices = [(each.label, each.description) for each in parked.question.options]
        assert choices == [("€" * 66, "d" * 200)] * 8

        again, _ = await play(kernel, [], None, resume=parked.id, can_park=True)
        assert (again.stop_reason, again.question) == ("parked", parked.question)
        done, (request,) = await play(kernel, ["Done."], "Red.", resume=parked.id, can_park=True)
        assert done.stop_reason == "completed"
        assert [message.role for message in request.messages[-2:]] == ["tool", "user"]
        assert request.messages[-1].text == "Red."
