"""Kill a child of a kernel that runs in the test's own process."""

import os
import signal

from tests.support.workbench import until


async def kill_and_await_restart(kernel, plugin):
    """Returns once it has a new process."""

    def running():
        found = (c.pid for c in kernel.status() if (c.plugin, c.state) == (plugin, "running"))
        return next(found, None)

    pid = await until(running)
    os.kill(pid, signal.SIGKILL)
    await until(lambda: running() not in (None, pid))
