"""The limits in the bundled plugins' READMEs that their own tests do not reach."""

import json
import re
import time
from types import SimpleNamespace

import tomlkit
import trio

from supervisor import open_kernel
from supervisor.kit import plugsup
from tests.agent.rig import plugin, tool
from tests.edges.edge import KIB, limit_test
from tests.plugins.rig import configure, load_module, messages_from, play, spawn
from tests.support.workbench import write


async def refusal(bench, name, **options):
    config = {"restart": {"max_failed_starts": 1}, "plugins": {name: {"options": options}}}
    write(bench.state / "config.toml", tomlkit.dumps(config))
    async with open_kernel(bundled=[name]) as kernel:
        await play(kernel, lambda request: "Done.")
        return "".join(diagnostic.message for diagnostic in kernel.diagnostics().get(name, ()))


@limit_test(16, "rules")
async def test_rules(bench, size):
    return await refusal(bench, "finishguard", rules=[{"nudge": "x", "min_turns": 1}] * size)


@limit_test(1000, "nudge")
async def test_nudge_length(bench, size):
    return await refusal(bench, "finishguard", rules=[{"nudge": "x" * size, "min_turns": 1}])


@limit_test(4, "reviewers")
async def test_reviewers(bench, size):
    return await refusal(bench, "advisor", reviewers=[{"name": f"r{n}"} for n in range(size)])


@limit_test(8, "max_notes")
async def test_notes(bench, size):
    return await refusal(bench, "advisor", max_notes=size)


async def call_memory(name, **arguments):
    async with open_kernel(bundled=["memory"]) as kernel:
        result = await kernel.call_tool(name, arguments)
    return result.text if result.is_error else None


@limit_test(16, "tags")
async def test_tags(bench, size):
    return await call_memory("learn", lesson="x", tags=[f"t{n}" for n in range(size)])


@limit_test(20, "at most 20")
async def test_memories_recalled(bench, size):
    async with open_kernel(bundled=["memory"]) as kernel:
        for n in range(size):
            await kernel.call_tool("learn", {"lesson": f"Lesson {n}"})
        result = await kernel.call_tool("memory_recall", {"query": "", "limit": size})
    return None if result.text.count("Lesson") == size else result.text


@limit_test(64, "kept from 1")
def test_pending_runs(bench, size):
    with load_module("memory", "store").opened(str(bench.folder / "m"), "") as memories:
        for n in range(size):
            memories.add_evidence(str(n), "")
        first = memories.evidence()[0]["task"]
    return None if first == "0" else f"kept from {first}"


@limit_test(200, "job-")
async def test_jobs_remembered(bench, size):
    async with open_kernel(bundled=["jobs"]) as kernel:
        kernel.load(plugin(tools=[tool("t")]))
        ids = []
        for _ in range(size):
            started = await kernel.call_tool("job_start", {"tool": "t"})
            ids.append(re.search(r"job-\w{8}", started.text)[0])
            await kernel.call_tool("job_wait", {"id": ids[-1]})
        first = await kernel.call_tool("job_wait", {"id": ids[0]})
    return first.text if first.is_error else None


@limit_test(2 * KIB, "without")
async def test_announced_bytes(bench, size):
    async with open_kernel(bundled=["jobs"]) as kernel:
        kernel.load(plugin(tools=[tool("t", "x" * size)]))
        result, _ = await play(kernel, [("job_start", {"tool": "t"}), "Done.", "Done."])
    (announcement,) = messages_from("jobs", result)
    return None if "x" * size in announcement else f"without the result: {announcement}"


@limit_test(4, "Before you finish", past=6)
async def test_seconds_that_a_finish_waits_for_a_job(bench, size):
    ended = trio.Event()

    async def end_later():
        await trio.sleep(size)
        ended.set()

    async def job(arguments, meta):
        await ended.wait()
        return "ok"

    def finish(request):
        nursery.start_soon(end_later)
        return "Done."

    async with open_kernel(bundled=["jobs"]) as kernel, trio.open_nursery() as nursery:
        kernel.load(plugin(tools=[tool("t", job)]))
        result, _ = await play(kernel, [("job_start", {"tool": "t"}), finish, "Done.", "Done."])
    return None if "succeeded" in (text := messages_from("jobs", result)[0]) else text


@limit_test(120, "running")
def test_seconds_of_job_wait(bench, size):
    """A sandboxed plugin's clock can't be moved, so here the plugin runs under a mock host."""
    clock = [0]

    def ask(service, tickets, seconds):
        clock[0] = min(size, clock[0] + seconds)
        return {"errands": [{"state": "done" if clock[0] == size else "running"}]}

    plugsup.Extension.serve, time.monotonic = lambda self: None, lambda: clock[0]
    job = {"id": "j", "title": "t", "ticket": "1", "state": "running", "told": False}
    info = {"limits": {"max_tool_result_len": 0}}
    run = SimpleNamespace(state={"j": job}, info=info, ask=ask, progress=lambda text: None)
    load_module("jobs", "main").job_wait(run, "j", timeout_seconds=1000)
    return job["state"].removeprefix("succeeded")


@limit_test(2000, "cut")
async def test_lesson_bytes(bench, size):
    async with open_kernel(bundled=["memory"]) as kernel:
        await kernel.call_tool("learn", {"lesson": (lesson := "é" * 999 + "x" * (size - 1998))})
        result = await kernel.call_tool("memory_recall", {"query": ""})
    assert lesson[:1001] in result.text
    return None if lesson in result.text else "cut"


@limit_test(2000, "No memory matches")
async def test_query_bytes(bench, size):
    async with open_kernel(bundled=["memory"]) as kernel:
        await kernel.call_tool("learn", {"lesson": "milk"})
        result = await kernel.call_tool("memory_recall", {"query": "milk".rjust(size)})
    return None if "milk" in result.text else result.text


async def consolidate(bench, memories=0, failures=0, changes=()):
    """Return what the model is shown after that many failures, and the memories afterwards."""
    settings = {"options": {"consolidate": True}, "powers": ["model", "transcript"]}
    configure(bench, memory=settings)
    async with open_kernel(bundled=["memory"]) as kernel:
        for n in range(memories):
            await kernel.call_tool("learn", {"lesson": f"Lesson {n}"})
        for _ in range(failures):
            await play(kernel, ["Done.", "No JSON."])
        _, (_, request) = await play(kernel, ["Done.", json.dumps({"changes": changes})])
        kept = await kernel.call_tool("memory_recall", {"query": ""})
    return json.loads(request.messages[0].text), kept.text


@limit_test(32, "32 shown")
async def test_memories_of_a_consolidation(bench, size):
    count = len((await consolidate(bench, memories=size))[0]["memories"])
    return None if count == size else f"{count} shown"


@limit_test(4, "4 shown")
async def test_runs_of_a_consolidation(bench, size):
    count = len((await consolidate(bench, failures=size - 1))[0]["runs"])
    return None if count == size else f"{count} shown"


@limit_test(16, "No memory")
async def test_changes_of_a_consolidation(bench, size):
    changes = [{"action": "add", "content": f"Lesson {n}"} for n in range(size)]
    _, kept = await consolidate(bench, changes=changes)
    return None if "Lesson" in kept else kept


@limit_test(8000, "cut")
def test_bytes_of_an_answer_that_a_reviewer_gets(bench, size):
    return (
        None
        if "x" * size in load_module("advisor", "notes").question("x" * size, [], [], [])
        else "cut"
    )


# A third of the 40 calls of a run.
@limit_test(13, "13")
async def test_subagents_of_a_run(bench, size):
    steps = [step for _ in range(size) for step in (spawn(), "Helped.")]
    async with open_kernel(bundled=["subagent"]) as kernel:
        result, _ = await play(kernel, [*steps, "Done."])
    return "".join(message.text for message in result.messages if message.is_error)
