"""A tool that is ejected again while a call waits for it: a race, forced to happen."""

import trio
import trio.testing

from supervisor import open_kernel
from tests.support.workbench import until


class Ejector:
    """A host plugin that acts while a run takes in the registry's changes."""

    name = "ejector"

    def __init__(self, kernel):
        self.kernel = kernel

    def register(self, registry):
        registry.add_extension(self)

    async def begin_run(self, run):
        self.kernel.eject("p")


async def test_a_tool_that_is_ejected_again_under_a_waiting_call_is_not_called_unknown(bench):
    texts = []

    async def call():
        texts.append((await kernel.call_tool("p__run")).text)

    wait = "while os.path.exists(DATA + '/wait'): time.sleep(0.01)"
    async with open_kernel(bench.plugin(before=wait)) as kernel:
        assert not (await kernel.call_tool("p__run")).is_error
        kernel.eject("p")
        (bench.data() / "wait").touch()
        kernel.restore("p")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call)
            await until(lambda: any(run.calls_in_flight for run in kernel._runs.by_caller.values()))
            await trio.testing.wait_all_tasks_blocked()
            kernel.load(Ejector(kernel))
            (bench.data() / "wait").unlink()
    assert texts[0].startswith("Plugin p was ejected")
