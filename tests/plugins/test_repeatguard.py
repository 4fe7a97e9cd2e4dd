"""The bundled plugin `repeatguard`."""

from supervisor import Caller, open_kernel
from tests.support.crashing import kill_and_await_restart
from tests.support.workbench import write


def configure(bench, options):
    write(bench.state / "config.toml", f"[plugins.repeatguard]\noptions = {{ {options} }}")


async def test_what_counts_and_what_restarts_the_count(bench):
    configure(bench, 'thresholds = [4, 2], include = ["p__*"], exclude = ["*poll"]')
    root = bench.plugin(tools=["run", "other", "poll"])
    async with open_kernel(root, bundled=["repeatguard"]) as kernel:

        async def reminder(tool="p__run", caller="one", **arguments):
            result = await kernel.call_tool(tool, arguments, caller=Caller(caller))
            return result.text.partition("[repeatguard] ")[2]

        long = "é" * 300_000
        assert not await reminder(a=1, b=long)
        assert not await reminder(a=1, b=long, caller="two")
        assert (await reminder(b=long, a=1)).startswith("You are repeating")
        for unwatched in ("p__poll", "p__poll", "q__run", "q__run"):
            assert not await reminder(unwatched)
        assert not await reminder(a=1, b=long)
        await kill_and_await_restart(kernel, "repeatguard")
        detailed = await reminder(a=1, b=long)
        assert "p__run 4 times in a row" in detailed
        assert ('{"a": 1, "b": "' + long)[:500] + "...\n" in detailed
        assert not await reminder(a=1, b=long)

        for tool, number in (("p__run", 1), ("p__run", 2), ("p__other", 2), ("p__run", 2)):
            assert not await reminder(tool, a=number)
        assert not await reminder("p__refused")
        assert await reminder("p__refused")
