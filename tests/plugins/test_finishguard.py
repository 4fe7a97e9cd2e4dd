"""The bundled plugin `finishguard`."""

from supervisor import open_kernel
from tests.plugins.rig import configure, killing, messages_from, play, results, spawn

RULES = [
    {"must_not_match": r"(?i)\btodo\b", "nudge": "No TODO."},
    {"must_match": r"\.$", "nudge": "End it."},
    {"if_called": "p__write*", "must_call": "p__test", "nudge": "Test."},
    {"if_called": "p__slow", "min_turns": 3, "nudge": "Go on."},
]
WRITE, TEST = ("p__write_file", {}), ("p__test", {})


async def test_rules(bench):
    configure(bench, finishguard={"options": {"rules": RULES}})
    root = bench.plugin(tools=["write_file", "test", "slow"])
    async with open_kernel(root, bundled=["finishguard", "subagent"]) as kernel:

        async def nudges(*steps, **options):
            result, requests = await play(kernel, steps, **options)
            assert (result.stop_reason, len(requests)) == ("completed", len(steps))
            return [
                text.removeprefix("[finishguard] ") for text in messages_from("finishguard", result)
            ]

        assert await nudges("Fine.") == []
        assert await nudges("A Todo", "Fine.") == ["No TODO.\nEnd it."]
        assert await nudges(("p__slow", {}), "Early.", "Fine.") == ["Go on."]
        failing = "p__test", {"code": "result = {'content': [], 'isError': True}"}
        steps = TEST, WRITE, "Untested.", failing, "Failed.", "The third passes."
        assert await nudges(*steps) == ["Test."] * 2
        assert await nudges(WRITE, TEST, "Tested.") == []

        steps = ["1", killing(kernel, "finishguard", "2"), spawn(), "a", "b", "c", "3"]
        first, _ = await play(kernel, steps)
        assert (first.final, results(first)) == ("3", ["c"])
        assert len(await nudges("4", "5", "6", resume=first.id)) == 4
