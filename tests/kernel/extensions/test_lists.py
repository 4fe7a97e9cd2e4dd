"""An extension that is slow to begin a run does not hold up the list of tools."""

import trio

from supervisor import Caller, open_kernel
from supervisor.kernel.runs import run as run_module
from tests.support.workbench import until, write

GATED = "while not os.path.exists(os.environ['PLUGIN_DATA'] + '/go'): time.sleep(0.01)\n"


async def test_a_list_begins_no_gate_and_the_first_call_still_does(bench, rig):
    on = {"before_tool": "answer = {'deny': 'no'}"}
    bench.plugin()
    bench.configure(p={}, x=rig.extension("x", ["before_tool"], on, tools=(), gate=True))
    async with open_kernel() as kernel:
        await kernel.wait_for_lists(Caller(), 60)
        assert [tool.name for tool in await kernel.tools_at_hand(Caller())] == ["p__run"]
        assert not rig.received("begin_run")
        assert "[x] no" in (await kernel.call_tool("p__run")).text


async def test_a_late_pick_of_tools_is_announced(bench, rig, monkeypatch):
    monkeypatch.setattr(run_module, "LIST_TIMEOUT", 0.05)
    on = {"begin_run": f"{GATED}answer = {{'tools': ['a']}}"}
    bench.configure(x=rig.extension("x", on=on, tools=("a", "b"), hook_timeout=600))
    async with open_kernel() as kernel:
        await kernel.wait_for_lists(Caller(), 60)
        with trio.fail_after(60):
            assert len(await kernel.tools_at_hand(Caller())) == 2
        version = kernel.list_changes.versions["tools"]
        write(bench.data("x") / "go", "")
        await until(lambda: kernel.list_changes.versions["tools"] > version)
        assert [tool.name for tool in await kernel.tools_at_hand(Caller())] == ["x__a"]
