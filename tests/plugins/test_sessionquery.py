"""The bundled plugin `sessionquery`."""

from supervisor import open_kernel
from supervisor.extproto.values import RunLimits
from tests.plugins.rig import killing, play, results, spawn


def query(words, **more):
    return "session_query", {"query": words, **more}


async def test_searching_a_session(bench):
    async with open_kernel(bundled=["sessionquery", "subagent"]) as kernel:
        assert not await kernel.list_tools()
        long = "ﬁß é " * 500 + "the Zürich office " + "é" * 500
        first, _ = await play(kernel, [long], "Cafés, CAFE and tea")
        await play(kernel, ["One cafe, late, and tea."], "One cafe and tea.", resume=first.id)
        searches = [query("TEA café"), query("zurich"), query("cafe coffee"), query("", limit=1)]
        steps = [
            killing(kernel, "sessionquery", searches),
            query("zurich"),
            spawn("Find tea."),
            query("tea"),
            lambda request: request.messages[-1].text,
            "Done.",
        ]
        result, _ = await play(kernel, steps, "Look back.", resume=first.id)
        ranked, excerpt, nothing, latest, again, childs = results(result)
        hits = [line.partition("] ") for line in ranked.splitlines()]
        assert [text for _, _, text in hits] == [
            "Cafés, CAFE and tea",
            "One cafe, late, and tea.",
            "One cafe and tea.",
        ]
        assert hits[1][0] == "[turn 2, assistant"
        assert "the Zürich office" in excerpt
        assert 590 < len(excerpt.partition("] ")[2].encode()) <= 600
        assert again == excerpt
        assert nothing == "No message matches."
        assert latest.endswith("user] Look back.")
        assert childs.partition("] ")[2] == "Find tea."

        unknown = [("nothing", {"n": n}) for n in range(60)]
        result, _ = await play(kernel, [unknown, [query(""), query("", limit=99)], "Done."])
        assert [len(text.splitlines()) for text in results(result)[-2:]] == [10, 50]

        # What was compacted is found too.
        turns = iter(
            [*(["x" * 6000, query("nothing")] for _ in range(4)), query("kumquat"), "Done."]
        )
        first, _ = await play(kernel, ["The word is kumquat."], durable=False)
        result, requests = await play(
            kernel,
            lambda request: next(turns) if request.tools and request.may_call else "A summary.",
            resume=first,
            durable=False,
            limits=RunLimits(max_context_tokens=4000),
        )
    assert "kumquat" not in str(requests[-2].messages)
    assert results(result)[-1] == "[turn 1, assistant] The word is kumquat."
