"""The bundled plugins' READMEs, where their own tests stop short."""

import re

import tomlkit

from supervisor import open_kernel
from tests.agent.rig import plugin, tool
from tests.edges.edge import KIB, edge
from tests.plugins.rig import module, play, said_by
from tests.support.workbench import write


async def refusal(bench, name, **options):
    config = {"restart": {"max_failed_starts": 1}, "plugins": {name: {"options": options}}}
    write(bench.state / "config.toml", tomlkit.dumps(config))
    async with open_kernel(bundled=[name]) as kernel:
        await play(kernel, lambda request: "Done.")
        return "".join(each.message for each in kernel.diagnostics().get(name, ()))


@edge(16, "rules")
async def test_rules(bench, size):
    return await refusal(bench, "finishguard", rules=[{"nudge": "x", "min_turns": 1}] * size)


@edge(1000, "nudge")
async def test_nudge_length(bench, size):
    return await refusal(bench, "finishguard", rules=[{"nudge": "x" * size, "min_turns": 1}])


@edge(4, "reviewers")
async def test_reviewers(bench, size):
    return await refusal(bench, "advisor", reviewers=[{"name": f"r{n}"} for n in range(size)])


@edge(8, "max_notes")
async def test_notes(bench, size):
    return await refusal(bench, "advisor", max_notes=size)


async def remembering(name, **arguments):
    async with open_kernel(bundled=["memory"]) as kernel:
        result = await kernel.call_tool(name, arguments)
    return result.text if result.is_error else None


@edge(16, "tags")
async def test_tags(bench, size):
    return await remembering("learn", lesson="x", tags=[f"t{n}" for n in range(size)])


@edge(20, "at most 20")
async def test_memories_recalled(bench, size):
    async with open_kernel(bundled=["memory"]) as kernel:
        for n in range(size):
            await kernel.call_tool("learn", {"lesson": f"Lesson {n}"})
        result = await kernel.call_tool("memory_recall", {"query": "", "limit": size})
    return None if result.text.count("Lesson") == size else result.text


@edge(64, "kept from 1")
def test_pending_runs(bench, size):
    with module("memory", "store").opened(str(bench.folder / "m"), "") as memories:
        for n in range(size):
            memories.add_evidence(str(n), "")
        first = memories.evidence()[0]["task"]
    return None if first == "0" else f"kept from {first}"


@edge(200, "job-")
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


@edge(2 * KIB, "without")
async def test_announced_bytes(bench, size):
    async with open_kernel(bundled=["jobs"]) as kernel:
        kernel.load(plugin(tools=[tool("t", "x" * size)]))
        result, _ = await play(kernel, [("job_start", {"tool": "t"}), "Done.", "Done."])
    (announcement,) = said_by("jobs", result)
    return None if "x" * size in announcement else f"without the result: {announcement}"
