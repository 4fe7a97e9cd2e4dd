"""spill, repeatguard and jobs through whole runs, resumes, child runs and kills."""

import re

from supervisor import open_kernel
from supervisor.agent import Agent, RunLimits, ScriptedModel
from tests.plugins.rig import killing, messages_from, play, results, spawn, tools
from tests.support.workbench import until

REPEATED_CALL = "p__run", {"code": "1"}


def recording(requests, step):
    return lambda request: requests.append(request.messages) or step


async def finish(kernel, steps, resume=None, **options):
    result, _ = await play(kernel, steps, resume=resume, **options)
    assert not result.failure
    return result


async def try_spill(kernel):
    locators, child, limits = [], [], RunLimits(max_tool_result_len=1000)
    large = "p__run", {"code": "text = 'a' * 2000 + 'MIDDLE' + 'z' * 2000"}

    def read(request):
        locators.extend(re.findall(r'locator="(\w+)"', request.messages[-1].text))
        return "read_spill", {"locator": locators[0], "offset": 2000}

    steps = [large, killing(kernel, "spill", read), spawn(), read, large, recording(child, "Seen.")]
    first = await finish(kernel, [*steps, "Done."], limits=limits)
    preview, page, _ = results(first)
    assert (len(preview) <= 1000, "MIDDLE" in preview) == (True, False)
    assert page == "[bytes 2000-2904 of 4006; next offset 2904]\nMIDDLE" + "z" * 898
    assert first.traces[0].result_ref == locators[0]
    foreign, own = (each.text for each in child[0] if each.role == "tool")
    assert (foreign, "read_spill(locator=" in own) == ("no such blob was found", True)

    def only_self_gated(tool, arguments):
        return "nothing is allowed"

    options = {"limits": limits, "policy": only_self_gated}
    assert results(await finish(kernel, [read, "Done."], first.id, **options))[-1] == page

    _, (request,) = await play(kernel, ["Done."], limits=RunLimits(max_tool_result_len=100))
    assert "read_spill" not in tools(request)


async def try_repeatguard(kernel):
    child = []
    steps = [
        REPEATED_CALL,
        ("job_list", {}),
        REPEATED_CALL,
        killing(kernel, "repeatguard", [REPEATED_CALL, REPEATED_CALL]),
        REPEATED_CALL,
    ]
    first = await finish(
        kernel, [*steps, spawn(), REPEATED_CALL, REPEATED_CALL, recording(child, "Seen."), "Done."]
    )
    brief, detailed = messages_from("repeatguard", first)
    assert ("You are repeating" in brief, "p__run 5 times" in detailed) == (True, True)
    position = [each.text for each in first.messages].index(brief)
    assert [each.role for each in first.messages[position - 2 : position]] == ["tool", "tool"]
    assert "repeatguard" not in [each.source for each in child[0]]

    twice = await finish(kernel, [REPEATED_CALL, REPEATED_CALL, "Done."])
    resumed = await finish(kernel, [REPEATED_CALL, REPEATED_CALL, "Done."], twice.id)
    assert messages_from("repeatguard", resumed) == []

    agent = Agent(
        kernel,
        ScriptedModel(
            [REPEATED_CALL, lambda _: agent.steer("Again.") or REPEATED_CALL, REPEATED_CALL, "."]
        ),
    )
    assert messages_from("repeatguard", await agent.run("Go.")) == []
    refused = await finish(kernel, [[REPEATED_CALL] * 3, "Done."], policy=lambda *_: "not now")
    assert len(messages_from("repeatguard", refused)) == 1


async def try_jobs(kernel, bench):
    ids, child = [], []

    def start(code):
        return "job_start", {"tool": "p__run", "arguments": {"code": code}}

    def about(tool):
        def step(request):
            ids[:] = re.findall(r"job-\w+", " ".join(m.text for m in request.messages)) or ids
            return tool, {"id": ids[-1]}

        return step

    async def release(request):
        await kernel.call_tool("p__run", {"code": "go.release()"})
        return "Too early."

    held = start("go.acquire(); time.sleep(0.1); text = 'slowly done'")
    steps = [held, about("job_status"), spawn(), about("job_status"), recording(child, "Seen.")]
    first = await finish(kernel, [*steps, killing(kernel, "jobs", release), REPEATED_CALL, "Done."])
    assert results(first)[1].endswith(": running")
    assert "is unknown" in child[0][-1].text
    assert messages_from("jobs", first) == [f"[jobs] {ids[0]} (p__run): succeeded\nslowly done"]
    assert (first.final, first.notes[0][0]) == ("Done.", "jobs")

    async def once_it_ended(request):
        await until(lambda: sum("via" in each for each in bench.audit("call")) == 2)
        return REPEATED_CALL

    quick = await finish(kernel, [start("text = 'quick'"), once_it_ended, "Done."])
    (news,) = messages_from("jobs", quick)
    assert (news.endswith("succeeded\nquick"), quick.notes) == (True, ())

    steps = [held, "Too early.", about("job_status"), "Out of turns."]
    left = await finish(kernel, steps, limits=RunLimits(max_tool_calls=3))
    assert "use job_wait or job_cancel" in messages_from("jobs", left)[0]
    assert await until(lambda: bench.received("notifications/cancelled"))
    resumed = await finish(kernel, [about("job_wait"), "Done."], left.id)
    assert "is unknown" in results(resumed)[-1]


async def test_each_in_runs_resumes_children_and_across_a_kill(bench):
    root = bench.plugin(before="go = threading.Semaphore(0)")
    async with open_kernel(root, bundled=["spill", "repeatguard", "jobs", "subagent"]) as kernel:
        await try_spill(kernel)
        await try_repeatguard(kernel)
        await try_jobs(kernel, bench)
        assert kernel.diagnostics() == {}
