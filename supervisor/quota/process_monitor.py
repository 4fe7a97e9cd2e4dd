"""The thread that checks all children against their soft caps, ten times a second."""

import time
from collections import deque
from contextlib import suppress

from supervisor.quota.polling import PollingThread
from supervisor.quota.proc_scan import ProcScan
from supervisor.quota.watch import LimitWatch

INTERVAL_SECONDS = 0.1
# Scan this often in any case: the last scan may have missed a process in a tree that now sleeps.
SCAN_SECONDS = 10.0
IDLE_SECONDS, IDLE_PER_ROUND = 3.0, 40


class ProcessMonitor:
    """Checks each `LimitWatch` whose processes have run. An idle one costs a read of a CPU clock.

    Children that have not run for IDLE_SECONDS take turns, IDLE_PER_ROUND to a round, so any number
    of them costs the same.
    """

    def __init__(self) -> None:
        self._watches: set[LimitWatch] = set()
        self._active_until: dict[LimitWatch, float] = {}
        self._turns: deque[LimitWatch] = deque()
        self._scan = ProcScan()
        self._next_scan = 0.0
        self.thread = PollingThread(
            "process monitor", INTERVAL_SECONDS, self._round, lambda: self._watches
        )

    def add(self, watch: LimitWatch) -> None:
        self._watches.add(watch)
        self._turns.appendleft(watch)
        self.thread.wake()

    def discard(self, watch: LimitWatch) -> None:
        self._watches.discard(watch)

    def _round(self) -> None:
        now = time.monotonic()
        active = [watch for watch in self._due(now) if watch.needs_check(now)]
        self._active_until.update(dict.fromkeys(active, now + IDLE_SECONDS))
        # Listed before the scan, so that the scan has seen the processes of them all.
        watches = list(self._watches)
        with suppress(OSError):
            if now >= self._next_scan or (active and self._scan.is_stale()):
                self._scan.refresh()
                self._next_scan = now + SCAN_SECONDS
                for watch in watches:
                    watch.update_members(self._scan.trees)
        for watch in active:
            with suppress(OSError):
                watch.check()

    def _due(self, now: float) -> set[LimitWatch]:
        """The watches of this round: those that ran lately, and the next few in turn."""
        self._active_until = {watch: end for watch, end in self._active_until.items() if end > now}
        count = min(IDLE_PER_ROUND, len(self._turns))
        in_turn = {self._turns.popleft() for _ in range(count)} & self._watches
        self._turns.extend(in_turn)
        return in_turn | self._watches.intersection(self._active_until)
