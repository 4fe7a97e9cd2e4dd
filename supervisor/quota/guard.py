"""The limits of one launch, as the owner of its process sees them."""

from contextlib import suppress

import trio

from supervisor.quota.cgroup import Cgroup
from supervisor.quota.disk_monitor import DiskMonitor
from supervisor.quota.gil_yield import GilYield
from supervisor.quota.process_monitor import ProcessMonitor
from supervisor.quota.watch import LimitWatch, WatchSpec


class Monitors:
    """The two threads that all of a limiter's guards share, and the task that lets them run."""

    def __init__(self) -> None:
        self.processes = ProcessMonitor()
        self.disks = DiskMonitor()
        self.gil_yield = GilYield(self.processes.thread, self.disks.thread)


class LimitGuard:
    """Holds one child to its caps from `attach` to `close`, so also while it is being stopped.

    `rlimits` are for the child to set on itself, before it runs the plugin's code.
    """

    def __init__(
        self,
        spec: WatchSpec,
        rlimits: dict[int, tuple[int, int]],
        cgroup: Cgroup | None,
        monitors: Monitors,
    ) -> None:
        self.strengths = dict(spec.strengths)
        self.rlimits = rlimits
        self._spec, self._cgroup, self._monitors = spec, cgroup, monitors
        self._watch: LimitWatch | None = None
        self._breach: str | None = None
        self._is_closed = False

    @property
    def rss(self) -> int | None:
        return self._watch.rss if self._watch else None

    @property
    def cpu_seconds(self) -> float | None:
        return self._watch.sample.cpu_seconds if self._watch else None

    def attach(self, leader: int, pid: int) -> None:
        """Put the process `pid` under the caps. Call this before any of the plugin's code runs.

        `leader` is plugsup's own child, which leads the session. Any thread may call this, and a
        move into a cgroup can take Linux some milliseconds.
        """
        if self._cgroup:
            self._cgroup.add(pid)
        self._watch = LimitWatch(self._spec, leader, pid, self._monitors.disks)
        self._watch.open()
        self._monitors.processes.add(self._watch)

    async def wait_for_breach(self) -> str:
        """Wait until the tree is killed for passing a soft cap, and return the reason.

        The soft cap on CPU is enforced only during this wait, which leaves no process paused.
        """
        watch, breached, token = self._watch, trio.Event(), trio.lowlevel.current_trio_token()
        assert watch, "attach comes first"

        def on_breach() -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(breached.set)

        self._monitors.gil_yield.start()
        watch.on_breach = on_breach
        try:
            if watch.breach is None:
                await breached.wait()
        finally:
            watch.on_breach = None
            if watch.is_paused:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(watch.resume)
        assert watch.breach
        return watch.breach

    def breach(self) -> str | None:
        """Why the process was killed, if that was for a cap, hard or soft."""
        if self._breach is None and self._watch:
            self._breach = self._watch.breach
        if self._breach is None and self._cgroup:
            self._breach = self._cgroup.kill_reason()
        return self._breach

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self.breach()  # Remember the reason while the cgroup still exists.
        if self._watch:
            self._monitors.processes.discard(self._watch)
            self._watch.close()
        if self._cgroup:
            self._cgroup.remove()
