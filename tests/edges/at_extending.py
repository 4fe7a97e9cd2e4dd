"""The limits in protocol.md, tried with a sandboxed extension."""

import json
from contextlib import asynccontextmanager

import trio

from supervisor import open_kernel
from supervisor.kernel.runs.blobs import HEADER
from tests.agent.rig import plugin, tool
from tests.edges.edge import KIB, MIB, advance_clock, limit_test, padded
from tests.kernel.extensions.conftest import ExtensionRig


@asynccontextmanager
async def kernel_with_extension(bench, *arguments, **settings):
    rig = ExtensionRig(bench)
    bench.configure(x=rig.extension("x", *arguments, **settings))
    async with open_kernel() as kernel:
        yield rig, kernel


async def errors_of(bench, *arguments, **settings):
    async with kernel_with_extension(bench, *arguments, **settings) as (rig, kernel):
        result = await kernel.call_tool("x__do")
        return rig.diagnostics(kernel) or (result.text if result.is_error else None)


def refusal(answer):
    return answer if isinstance(answer, str) else None


@limit_test(64 * KIB, "65536")
async def test_answer_to_begin_run(bench, size):
    begin = json.loads(padded(size, lambda x: {"wants": {}, "x": x}))
    return await errors_of(bench, begin=begin)


@limit_test(64, "64 patterns")
async def test_patterns(bench, size):
    return await errors_of(bench, {"before_tool": {"tools": [f"{n}*" for n in range(size)]}})


@limit_test(100, "100 characters")
async def test_pattern_length(bench, size):
    return await errors_of(bench, {"before_tool": {"tools": ["*" * size]}})


@limit_test(64 * KIB, "65536")
async def test_added_text(bench, size):
    on = {"tool_interceptor": f"answer = {{'additional_contexts': ['x' * {size}]}}"}
    return await errors_of(bench, list(on), on, powers=["context", "calls"])


@limit_test(64, "64 texts")
async def test_added_texts(bench, size):
    on = {"step_interceptor": f"answer = {{'additional_contexts': ['x'] * {size}}}"}
    return await errors_of(bench, list(on), on, powers=["context"])


@limit_test(256 * KIB, "262144")
async def test_state_bytes(bench, size):
    async with kernel_with_extension(bench) as (rig, kernel):
        await rig.run_code(kernel, f"hand_over('x' * {size - 2})")
        if error := rig.diagnostics(kernel):
            return error
        await rig.kill(kernel)
        assert await rig.run_code(kernel, "text = len(state)") == size - 2
    return None


@limit_test(512 * MIB, "limits.blob_bytes")
async def test_blob_bytes(bench, size):
    async with kernel_with_extension(bench, powers=["blobs"]) as (rig, kernel):
        # The limit is on the file, with its header and a label of 16 bytes before each text.
        for length in [16 * MIB - 16] * 31 + [size - 31 * 16 * MIB - len(HEADER)]:
            code = f"text = host('blobs/save', text='x' * {length})"
            if error := refusal(await rig.run_code(kernel, code)):
                return error
            (bench.data("x") / "heard").unlink()
    return None


@limit_test(MIB, "cut to 1048576")
async def test_blob_page(bench, size):
    code = f"saved = host('blobs/save', text='x' * {2 * MIB})\n"
    code += f"text = host('blobs/read', locator=saved['locator'], limit={size})['end']"
    async with kernel_with_extension(bench, powers=["blobs"]) as (rig, kernel):
        return None if (end := await rig.run_code(kernel, code)) == size else f"cut to {end}"


@limit_test(16, "16")
async def test_errands_running(bench, size):
    code = f"text = [host('tools/start', tool='wait') for _ in range({size})][-1]"
    async with kernel_with_extension(bench, powers=["invoke"]) as (rig, kernel):
        kernel.load(plugin(tools=[tool("wait", lambda *_: trio.Event().wait())]))
        return refusal(await rig.run_code(kernel, code))


@limit_test(256, "unknown")
async def test_results_kept(bench, size):
    code = f"for n in range({size}):\n ticket = host('tools/start', tool='echo')['ticket']\n"
    code += " host('tools/wait', tickets=[ticket], seconds=9)\n first = first if n else ticket\n"
    code += "text = host('tools/wait', tickets=[first])['errands'][0]['state']"
    async with kernel_with_extension(bench, powers=["invoke"]) as (rig, kernel):
        kernel.load(rig.echo)
        return None if (state := await rig.run_code(kernel, code)) == "done" else state


@limit_test(64 * MIB, "unknown")
async def test_bytes_of_results_kept(bench, size):
    around = len('{"content":[{"type":"text","text":""}]}')
    lengths = [1] + [4 * MIB - around] * 15 + [size - 60 * MIB - 2 * around - 1]
    code = "tickets = [host('tools/start', tool='fill')['ticket']]\n"
    code += "for _ in range(16):\n host('tools/wait', tickets=tickets[-1:], seconds=9)\n"
    code += " tickets.append(host('tools/start', tool='fill')['ticket'])\n"
    code += "host('tools/wait', tickets=tickets[-1:], seconds=9)\n"
    code += "text = host('tools/wait', tickets=tickets[:1])['errands'][0]['state']"
    async with kernel_with_extension(bench, powers=["invoke"]) as (rig, kernel):
        kernel.load(plugin(tools=[tool("fill", lambda *_: "x" * lengths.pop(0))]))
        state = await rig.run_code(kernel, code)
    assert not lengths
    return None if state == "done" else state


def priority_error(bench, priority):
    bench.plugin()
    bench.configure(p={"priority": priority})
    return bench.manage("grant", "p").stderr


@limit_test(100, "100")
def test_highest_priority(bench, size):
    return priority_error(bench, size)


@limit_test(99, "-99")
def test_lowest_priority(bench, size):
    return priority_error(bench, -size)


@limit_test(9, "10 s", past=11)
async def test_hook_seconds(bench, size):
    on = {"step_interceptor": f"time.sleep({size})"}
    return await errors_of(bench, list(on), on, powers=["context"])


@limit_test(55, "asked again", past=61)
async def test_seconds_of_rest(bench, size):
    wants, on = {"before_tool": {"tools": ["echo"]}}, {"before_tool": "sys.exit()"}
    async with kernel_with_extension(bench, wants, on, powers=["calls"], hook_timeout=0.5) as (
        rig,
        kernel,
    ):
        kernel.load(rig.echo)
        await rig.wait_until_begun(kernel)
        for _ in range(3):
            await kernel.call_tool("echo")
        await trio.sleep(0.5)
        await advance_clock(size)
        await kernel.call_tool("echo")
        return None if len(rig.received("before_tool")) == 3 else "asked again"


@limit_test(1000, "1000 answered")
async def test_tickets_of_a_wait(bench, size):
    code = f"text = len(host('tools/wait', tickets=list(map(str, range({size}))))['errands'])"
    async with kernel_with_extension(bench, powers=["invoke"]) as (rig, kernel):
        count = await rig.run_code(kernel, code)
    return None if count == size else f"{count} answered"
