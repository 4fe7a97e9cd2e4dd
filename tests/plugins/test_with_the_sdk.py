"""The bundled plugins that serve any MCP client, tried with the SDK's own."""

import re
from contextlib import suppress

import psutil
import trio
from mcp import Client, StdioServerParameters

from tests.support.workbench import until

GATEWAY_PLUGINS = "spill", "repeatguard", "jobs", "todo", "memory"
LINES = "''.join(f'{n:01021}é\\n' for n in range(5 * 1024))"
SHAPE = {"type": "object", "properties": {"result": {"type": "string"}}, "required": ["result"]}
TYPED = {"name": "typed", "inputSchema": {"type": "object"}, "outputSchema": SHAPE}
BOTH_FORMS = (
    "result = {'content': [{'type': 'text', 'text': text}], 'structuredContent': {'result': text}}"
)


def processes_of(bench, plugin):
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.environ().get("PLUGIN_DATA") == str(bench.state / "bundled" / plugin):
                found.append(process)
    return found


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


async def test_previews_reminders_and_jobs_outlive_a_kill_of_each_extension(bench):
    root = bench.plugin(tools=["run", TYPED], before="go = threading.Semaphore(0)")
    program, *arguments = bench.command(
        "serve", root, *(f"--with={name}" for name in GATEWAY_PLUGINS)
    )
    server = StdioServerParameters(command=program, args=arguments, env=bench.env)
    async with Client(server) as client:

        async def call(tool, /, **arguments):
            result = await client.call_tool(tool, arguments)
            assert not result.is_error, result
            return "\n".join(block.text for block in result.content)

        async def across_a_kill(plugin, code, tool="p__run"):
            """The extension dies while the third party works on the call."""

            async def kill():
                await until(lambda: plugin in bench.lines("working"))
                doomed = processes_of(bench, plugin)
                assert doomed
                for process in doomed:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                await until(lambda: all(map(has_ended, doomed)))
                (bench.data() / f"killed {plugin}").touch()

            wait = f"while not os.path.exists(DATA + '/killed {plugin}'): time.sleep(0.02)"
            async with trio.open_nursery() as nursery:
                nursery.start_soon(kill)
                return await call(tool, code=f"note('working', {plugin!r})\n{wait}\n{code}")

        async def read_back(preview, offsets):
            assert len(preview.encode()) <= 24 * 1024
            locator, pages = re.search(r'locator="(\w+)"', preview)[1], {}

            async def read(offset):
                page = await call("read_spill", locator=locator, offset=offset)
                pages[offset] = page.partition("\n")[2]

            # Many at once cost less than one by one.
            for first in range(0, len(offsets), 64):
                async with trio.open_nursery() as nursery:
                    for offset in offsets[first : first + 64]:
                        nursery.start_soon(read, offset)
            return "".join(map(pages.get, offsets))

        await client.list_tools()
        whole = eval(LINES)
        assert len(whole.encode()) == 5 * 2**20
        plain = await call("p__run", code=f"text = {LINES}")
        typed = await across_a_kill("spill", f"text = {LINES}; {BOTH_FORMS}", "p__typed")
        offsets = range(0, 5 * 2**20, 8192)
        assert (await read_back(typed, offsets) == whole) is True  # A diff would take minutes.
        # Reading all 640 pages takes seconds, so only the last few of this one are read.
        assert await read_back(plain, offsets[-3:]) == whole[-24 * 1023 :]

        assert await across_a_kill("repeatguard", "") == "run"
        again = [await call("p__run", code="1") for _ in range(3)]
        assert again[:2] == ["run", "run"]
        assert again[2].startswith("run\n[repeatguard] You are repeating")

        slow = {"code": "go.acquire(); text = 'slowly done'"}
        job = (await call("job_start", tool="p__run", arguments=slow)).split()[0]
        assert await across_a_kill("jobs", "") == "run"
        assert (await call("job_status", id=job)).endswith(": running")
        await call("p__run", code="go.release()")
        assert "succeeded\nslowly done" in await call("job_wait", id=job)

        item = {"id": "a", "content": "Survive a kill", "status": "in_progress"}
        await call("update_plan", items=[item])
        assert (await across_a_kill("todo", "")).startswith("run")
        done = {"action": "replace", "id": "a", "item": {**item, "status": "completed"}}
        assert await call("patch_plan", operations=[done])

        await call("learn", lesson="Ferries leave at dawn")
        assert (await across_a_kill("memory", "")).startswith("run")
        assert "Ferries leave at dawn" in await call("memory_recall", query="ferries")
