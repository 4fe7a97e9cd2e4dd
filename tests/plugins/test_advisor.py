"""The bundled plugin `advisor`."""

import json

import pytest
import trio

from supervisor import open_kernel
from supervisor.agent.models.interface import ModelError
from supervisor.extproto.values import RunLimits
from supervisor.kit.plugsup import Refused
from tests.plugins.rig import configure, killing, load_module, messages_from, play, spawn

notes = load_module("advisor", "notes")
CALL = "nothing", {}


def review(*texts, severity="concern"):
    return json.dumps({"notes": [{"text": text, "severity": severity} for text in texts]})


def is_review(request):
    return request.system.startswith("You review")


def material(request):
    return json.loads(request.messages[0].text)


async def test_finish_reviews(bench):
    async with open_kernel(bundled=["advisor", "subagent"]) as kernel:
        result, _ = await play(kernel, ["A.", review("A comma.", severity="nit")])
        assert not messages_from("advisor", result)
        assert result.notes == (("advisor", "reviewer (nit): A comma."),)
        for failure in (ModelError("down"), "Prose."):
            result, _ = await play(kernel, ["A.", failure])
            assert (result.stop_reason, result.final) == ("completed", "A.")

        steps = [spawn(), "Child.", review(), "A.", review("No </note> test.")]
        steps += [killing(kernel, "advisor", "B."), review("Slow."), "C."]
        first, requests = await play(kernel, steps)
        assert first.final == "C."
        child, one, two = filter(is_review, requests)
        assert not one.tools
        assert material(child)["messages"] == ["user: Help.", "assistant: Child."]
        assert material(one)["tool_calls"] == ['spawn_subagent({"task": "Help."}): ok']
        assert [note["text"] for note in material(two)["earlier_notes"]] == ["No </note> test."]
        assert "No &lt;/note&gt; test.</note>" in messages_from("advisor", first)[0]
        assert first.usage.input_tokens > sum(len(each.system) // 4 for each in (child, one, two))

        # Going on keeps the quota and the notes, and a new request renews them.
        cut, _ = await play(kernel, ["A.", review("Slow."), ModelError("down")])
        steps = ["B.", review("ＳＬＯＷ!")]  # noqa: RUF001
        result, _ = await play(kernel, steps, None, resume=cut.id)
        assert (result.final, len(messages_from("advisor", result))) == ("B.", 1)
        result, _ = await play(kernel, ["D.", review("Slow."), "E.", review()], resume=first.id)
        assert result.final == "E."


async def test_reviews_at_intervals(bench):
    options = {"interval_turns": 1, "max_interval_reviews": 3, "max_finish_reviews": 0}
    configure(bench, advisor={"options": options})
    async with open_kernel(bundled=["advisor"]) as kernel:
        steps = [CALL, review("Wrong tool."), CALL, "Prose.", *[CALL] * 4, review(), CALL, "Done."]
        result, requests = await play(kernel, steps)
        assert result.final == "Done."
        assert [at for at, each in enumerate(requests) if is_review(each)] == [1, 3, 8]
        assert material(requests[1])["tool_calls"] == ["nothing({}): refused"]
        assert "Wrong tool." in requests[2].messages[-1].text

        # Once compaction has taken a note from the model, it may be given again.
        for size, times in ((10, 1), (9000, 2)):
            turns = iter([CALL, ["x" * size, CALL], ["x" * size, CALL], CALL, "Done."])
            reviews = iter([review("Slow."), review(), review("Slow.")])

            def decide(request, turns=turns, reviews=reviews):
                if is_review(request):
                    return next(reviews)
                return next(turns) if request.messages[0].text.endswith("Go.") else "Go."

            result, _ = await play(kernel, decide, limits=RunLimits(max_context_tokens=2000))
            assert len(messages_from("advisor", result)) == times


async def test_reviewers_are_independent_and_a_silent_one_is_skipped(bench):
    reviewers = [{"name": name, "instructions": f"Be {name}"} for name in ("a", "b", "mute")]
    options = {"reviewers": reviewers, "timeout_seconds": 1, "max_finish_reviews": 1}
    configure(bench, advisor={"options": options})

    async def decide(request):
        if request.system.endswith("Be mute"):
            await trio.sleep_forever()
        return review("Slow.") if is_review(request) else "Done."

    async with open_kernel(bundled=["advisor"]) as kernel:
        result, _ = await play(kernel, decide)
    (advice,) = messages_from("advisor", result)
    assert advice.splitlines()[1:-1] == [
        f'<note by="{name}" severity="concern">Slow.</note>' for name in "ab"
    ]


def test_which_notes_count():
    history = []

    def sift(answer):
        return [
            tuple(each.values())
            for each in notes.accept_notes(notes.parse_notes(answer), history, 3, 20)
        ]

    assert sift(review("LGTM!", " ", "Looks good to me. No issues found.")) == []
    assert sift('So [1]:\n```json\n[{"text": "It isn\'t ok"}]\n```') == [("It isn't ok", "nit")]
    assert sift(review("it isnt OK...", severity="odd")) == []
    assert sift(review("it isnt OK", severity="BLOCKER")) == [("it isnt OK", "blocker")]
    assert sift(review("it isnt OK")) == []
    many = [*({"text": text} for text in "abc"), {"text": "é" * 30, "severity": "concern"}]
    assert sift(json.dumps(many)) == [("é" * 20, "concern"), ("a", "nit"), ("b", "nit")]
    for answer in ("", '{"notes": 3}', '{"notes": [{"text": 3}]}', '{"notes": ["a"]}'):
        with pytest.raises(Refused):
            notes.parse_notes(answer)


def test_what_is_sent_is_bounded():
    messages = [
        {"role": "tool", "source": "", "calls": [], "text": "é" * (5000 if n % 2 else 5)}
        for n in range(40)
    ]
    sent = json.loads(notes.question("é" * 9000, messages, list(range(40)), []))
    assert (len(sent["messages"]), len(sent["tool_calls"])) == (32, 32)
    assert 31_900 < len("".join(sent["messages"]).encode()) <= 32_000
    assert sent["final_answer"] == "é" * 4000
    worst = [{"by": '"' * 32, "severity": "blocker", "text": "&" * 2000}] * 32
    assert len(notes.as_advice(worst).encode()) < 64 * 1024 - 200
