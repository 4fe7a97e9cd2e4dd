"""The caps of one launch, as its owner sees them."""

from contextlib import suppress

import trio
from msgspec import Struct

from supervisor.quota.cgroup import Cgroup
from supervisor.quota.disk_monitor import DiskMonitor
from supervisor.quota.gil_yield import GilYield
from supervisor.quota.process_monitor import ProcessMonitor
from supervisor.quota.watch import LimitWatch, WatchSpec


class Monitors(Struct, frozen=True):
    """What all of a warden's guards share."""

    patrol: ProcessMonitor
    survey: DiskMonitor
    courtesy: GilYield


class LimitGuard:
    """The caps hold from `enclose` to `close`, so a child gains nothing while it is stopping."""

    def __init__(
        self,
        terms: WatchSpec,
        rlimits: dict[int, tuple[int, int]],
        cgroup: Cgroup | None,
        crew: Monitors,
    ) -> None:
        self.strengths = dict(terms.strengths)
        self.rlimits = rlimits
        self._terms, self._cgroup, self._crew = terms, cgroup, crew
        self._watch: LimitWatch | None = None
        self._cause: str | None = None
        self._is_closed = False

    @property
    def rss(self) -> int | None:
        return self._watch.rss if self._watch else None

    @property
    def cpu_seconds(self) -> float | None:
        return self._watch.cpu_seconds if self._watch else None

    def enclose(self, leader: int, pid: int) -> None:
        """Before any of the plugin's code runs. `leader` is our own child, and leads a session.

        Any thread may call this. A move into a cgroup can take Linux some milliseconds.
        """
        if self._cgroup:
            self._cgroup.take(pid)
        self._watch = LimitWatch(self._terms, leader, pid, self._crew.survey)
        self._watch.begin()
        self._crew.patrol.add(self._watch)

    async def watch(self) -> str:
        """Return the verdict on a breach, once the tree is killed. Meanwhile, pace its CPU."""
        watch, breached, token = self._watch, trio.Event(), trio.lowlevel.current_trio_token()
        assert watch, "enclose comes first"

        def tell() -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(breached.set)

        self._crew.courtesy.extend()
        watch.on_breach = tell
        try:
            if watch.verdict is None:
                await breached.wait()
        finally:
            watch.on_breach = None
            if watch.is_paused:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(watch.resume)
        assert watch.verdict
        return watch.verdict

    def cause(self) -> str | None:
        """The verdict, if a cap is why the process ended."""
        if self._cause is None and self._watch:
            self._cause = self._watch.verdict
        if self._cause is None and self._cgroup:
            self._cause = self._cgroup.cause()
        return self._cause

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self.cause()  # While the cgroup can still tell.
        if self._watch:
            self._crew.patrol.discard(self._watch)
            self._watch.end()
        if self._cgroup:
            self._cgroup.remove()
