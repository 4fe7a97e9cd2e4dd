"""Kill a child of a kernel that runs in the test's own process."""

import os
import signal

from tests.support.workbench import until


async def kill_and_await_restart(kernel, plugin):
    """Kill the plugin's child with SIGKILL, and return once a new process is running."""

    def running_pid():
        pids = (c.pid for c in kernel.status() if (c.plugin, c.state) == (plugin, "running"))
        return next(pids, None)

    pid = await until(running_pid)
    os.kill(pid, signal.SIGKILL)
    await until(lambda: running_pid() not in (None, pid))
