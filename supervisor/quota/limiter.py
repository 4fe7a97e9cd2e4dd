"""Admit launches, and give each one a `LimitGuard`, which holds it to its caps."""

import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakValueDictionary

import trio

from supervisor.quota.cgroup import CAPS, Cgroup, CgroupDelegation
from supervisor.quota.files import DiskMonitor, FolderCounter
from supervisor.quota.polling import GilYield
from supervisor.quota.process_monitor import ProcessMonitor
from supervisor.quota.rules import HostAccount, Isolation, OverQuotaError, Rlimits, Strength
from supervisor.quota.watch import LimitWatch, WatchSpec, file_breach
from supervisor.settings import Quota


class Limiter:
    """Sets up the limits of a kernel's children. It changes nothing before the first `admit`.

    All of its guards share its two monitors, and the task that yields the GIL to their threads.
    """

    def __init__(self, delegation: CgroupDelegation | None = None) -> None:
        linux = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        self._account = HostAccount(is_root=os.getuid() == 0, linux=linux)
        self._delegation = delegation or CgroupDelegation()
        self.process_monitor, self.disk_monitor = ProcessMonitor(), DiskMonitor()
        self.gil_yield = GilYield(self.process_monitor.thread, self.disk_monitor.thread)
        self._disks: WeakValueDictionary[object, FolderCounter] = WeakValueDictionary()
        self._lock = threading.Lock()

    def strengths(self, isolation: Isolation) -> dict[str, Strength]:
        """Whether each cap would be hard or soft, in a sandbox with this isolation."""
        by_cgroup = [CAPS[controller] for controller in self._delegation.controllers()]
        return self._account.strengths(isolation, by_cgroup)

    def admit(
        self,
        quota: Quota,
        isolation: Isolation,
        persistent: Sequence[str],
        temp: str | None,
        disk_temp: str | None = None,
    ) -> "LimitGuard":
        """Prepare the limits of one launch. Blocks, and raises OverQuotaError.

        `persistent` are the folders that count towards `disk`, and `temp` is the child's /tmp.
        If that is a tmpfs, `disk_temp` is another folder under the same cap.
        """
        with self._lock:
            counter = FolderCounter(persistent, "disk", quota.disk)
            disk = self._disks.setdefault((tuple(persistent), quota.disk), counter)
        # While another child of the plugin runs, the disk monitor keeps the figure up to date.
        if not disk.listeners or file_breach(quota, [disk.usage]):
            disk.count_now()
        if breach := file_breach(quota, [disk.usage]):
            remedy = "Remove that" if disk.usage.error else "Raise disk, or delete files"
            raise OverQuotaError(f"{breach}. {remedy} in {' or '.join(persistent)}")
        cgroup = self._delegation.new_cgroup()
        by_cgroup = cgroup.limit(quota, self._delegation.controllers()) if cgroup else ()
        tmpfs = (temp, "/dev/shm") if temp and isolation.has_tmpfs else ()
        strengths = self._account.strengths(isolation, by_cgroup)
        rlimits = self._account.rlimits(quota, isolation)
        spec = WatchSpec(quota, strengths, disk, temp=disk_temp if tmpfs else temp, tmpfs=tmpfs)
        return LimitGuard(spec, rlimits, cgroup, self)


class LimitGuard:
    """Holds one child to its caps from `attach` to `close`, so also while it is being stopped.

    `rlimits` are for the child to set on itself, before it runs the plugin's code.
    """

    def __init__(
        self, spec: WatchSpec, rlimits: Rlimits, cgroup: Cgroup | None, limiter: Limiter
    ) -> None:
        self.strengths = dict(spec.strengths)
        self.rlimits = rlimits
        self._spec, self._cgroup, self._limiter = spec, cgroup, limiter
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
        self._watch = LimitWatch(self._spec, leader, pid, self._limiter.disk_monitor)
        self._watch.open()
        self._limiter.process_monitor.add(self._watch)

    async def wait_for_breach(self) -> str:
        """Wait until the tree is killed for passing a soft cap, and return the reason.

        CPU is throttled by pausing, and only during this wait. When it ends, all are resumed.
        """
        watch, breached, token = self._watch, trio.Event(), trio.lowlevel.current_trio_token()
        assert watch, "attach comes first"

        def on_breach() -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(breached.set)

        self._limiter.gil_yield.start()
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
            self._limiter.process_monitor.discard(self._watch)
            self._watch.close()
        if self._cgroup:
            self._cgroup.remove()
