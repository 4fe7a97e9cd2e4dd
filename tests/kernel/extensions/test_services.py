import os

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from supervisor import Caller, HostTool, open_kernel
from supervisor.kernel.extensions import errands
from supervisor.kernel.extensions.blobs import Blobs
from supervisor.points import table
from supervisor.points.requests import BlobRange
from tests.support.workbench import until

ANY = {"text": "", "locator": "", "tool": "echo", "tickets": [], "messages": []}
ANY |= {"call": "", "task": "", "question": "", "goal": ""}


@pytest.mark.parametrize("is_granted", [True, False])
async def test_every_service_takes_its_power(bench, stage, is_granted):
    bench.configure(x=stage.extension("x", powers=list(table.POWERS) * is_granted))
    async with open_kernel() as kernel:
        kernel.load(stage.echo)
        for name in table.SERVICES:
            answer = str(await stage.do(kernel, f"text = host({name!r}, **{ANY})"))
            assert ("needs the power" in answer) != is_granted
            needs_the_loop = not name.startswith(("blobs/", "tools/"))
            assert ("not available" in answer) == (is_granted and needs_the_loop)
        assert "no open run" in await stage.do(kernel, "text = host('log/read', run='r0')")
        assert "$.text" in await stage.do(kernel, "text = host('blobs/save', text=1)")
    assert bool(stage.echo.calls) == is_granted


async def test_a_blob_belongs_to_one_plugin_in_one_run(bench, stage):
    entries = {name: stage.extension(name, powers=["blobs"]) for name in "xy"}
    bench.configure("[limits]\nblob_bytes = 1000", **entries)
    async with open_kernel() as kernel:
        saved = await stage.do(kernel, "text = host('blobs/save', text='é' * 100)")
        await stage.kill(kernel)
        read = f"text = host('blobs/read', locator={saved['locator']!r}, offset=3, limit=5)"
        assert await stage.do(kernel, read) == {"text": "éé", "start": 2, "end": 6, "size": 200}
        for others in ({"plugin": "y"}, {"caller": Caller(run="another")}):
            await stage.do(kernel, "host('blobs/save', text='mine' * 50)", **others)
            assert "no such blob" in await stage.do(kernel, read, **others)
        assert "limits.blob_bytes" in await stage.do(
            kernel, "text = host('blobs/save', text='x' * 800)"
        )
    assert not [name for name in os.listdir(bench.state) if "blob" in name or "tmp" in name]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("run"))


@given(st.text(), st.integers(-1, 20), st.text(max_size=30))
def test_pages_add_up_to_the_blob_also_for_a_later_process(folder, text, limit, guess):
    async def main():
        first, later = (Blobs("", folder, "x", 10**6) for _ in range(2))
        stored, pages, end = await first.save(text), [], 0
        await first.close()
        while end < stored.size:
            pages.append(await later.read(BlobRange(stored.locator, end, limit)))
            end = pages[-1].end
        assert "".join(page.text for page in pages) == text
        assert await later.read(BlobRange(guess)) is None
        await later.close()

    trio.run(main)


async def test_a_nested_call_goes_the_one_way_and_cannot_recurse(bench, stage):
    again = "answer = {'deny': str(host('tools/invoke', tool='echo', arguments={'text': 'loop'}))}"
    on = {"before_tool": f"if params['arguments'].get('text') in ('loop', 'bad'): {again}"}
    entries = {
        name: stage.extension(name, ["before_tool"], on, gate=True, powers=["invoke"])
        for name in "xy"
    }
    bench.plugin(tools=["run", "denied", "asked"])
    bench.configure(p={"tools": {"deny": ["denied"], "ask": ["asked"]}}, **entries)

    async def agree(_):
        return True

    async with open_kernel() as kernel:
        kernel.load(stage.echo)

        async def invoke(tool, ask=None, **arguments):
            code = f"text = host('tools/invoke', tool={tool!r}, arguments={arguments})"
            return str(await stage.do(kernel, code, ask=ask))

        assert "'text': 'run'" in await invoke("p__run")
        assert "policy denies" in await invoke("p__denied")
        assert "approval" in await invoke("p__asked")
        assert "'text': 'asked'" in await invoke("p__asked", agree)
        assert "cannot lead back" in await invoke("x__do")
        assert "cannot lead back" in await invoke("echo", text="bad")
    assert not stage.echo.calls
    assert [each["via"] for each in bench.audit("call") if each["plugin"] == "p"] == ["x:s"] * 2
    assert [each["tool"] for each in stage.asked("before_tool", "y") if each["nested"]][:2] == [
        "p__run",
        "p__asked",
    ]


async def test_background_calls_outlast_the_process_and_end_with_the_run(bench, stage):
    release, ended = trio.Event(), []

    class Slow:
        name = "slow"

        def register(self, registry):
            registry.add_tool(HostTool("slow", "", self.run))

        async def run(self, arguments, meta):
            try:
                await (release if arguments else trio.Event()).wait()
                return "late"
            finally:
                ended.append(arguments)

    bench.configure(x=stage.extension("x", powers=["invoke"]))
    async with open_kernel() as kernel:
        kernel.load(Slow())

        def host(service, **params):
            return stage.do(kernel, f"text = host({service!r}, **{params})")

        with kernel.session(Caller()):
            first = (await host("tools/start", tool="slow", arguments={"n": 1}))["ticket"]
            more = [await host("tools/start", tool="slow") for _ in range(errands.MAX_RUNNING)]
            assert more[-1] == "16 nested calls are running"
            await stage.kill(kernel)
            found = await host("tools/wait", tickets=[first, "t0"], seconds=600)
            assert [each["state"] for each in found["errands"]] == ["running", "unknown"]
            release.set()
            [done] = (await host("tools/wait", tickets=[first], seconds=600))["errands"]
            assert done["result"]["content"][0]["text"] == "late"
            [stopped] = (await host("tools/cancel", tickets=[more[0]["ticket"]]))["errands"]
            assert (stopped["state"], len(ended)) == ("cancelled", 2)
        await until(lambda: len(ended) == errands.MAX_RUNNING)
        await host("tools/start", tool="slow")
        await host("tools/wait", tickets=[], seconds=0)
        kernel.unload("x")
        await until(lambda: len(ended) == errands.MAX_RUNNING + 1)
