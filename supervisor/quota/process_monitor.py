"""The thread that checks all children against their soft caps, ten times a second.

It finds which processes belong to which launch by one listing of /proc, which serves every child.
"""

import os
import time
from collections import deque
from contextlib import suppress

from supervisor.quota import proc
from supervisor.quota.polling import PollingThread
from supervisor.quota.watch import LimitWatch

INTERVAL = 0.1
# Scan this often in any case: the last scan may have missed a process in a tree that now sleeps.
SCAN_SECONDS = 10.0
IDLE_SECONDS, IDLE_PER_ROUND = 3.0, 40
# The leader of a process that belongs to no launch.
NO_LEADER = 0
# Testing more new pids than this costs as much as listing /proc.
MAX_NEW_PIDS = 256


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
        self.thread = PollingThread("process monitor", INTERVAL, self._round, lambda: self._watches)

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


class ProcScan:
    """Groups this host's processes by their "leader": the child of plugsup's that they came from.

    A process is traced once, when it is first seen. If plugsup started the leader of its session,
    that is its leader, which is how an orphan is found in the landlock tier. Otherwise it has its
    parent's leader: in the namespace tier, an orphan's parent is the sandbox's init.

    trees         Maps each leader to its members' pids, each with its start time.
    _inodes       Those of the entries of /proc. An entry gets a new one when its pid is used again.
    _newest_pids  The newest pid at each of the last two calls of `is_stale`.
    """

    def __init__(self) -> None:
        self.trees: dict[int, dict[int, int]] = {}
        self._inodes: dict[int, int] = {}
        self._leaders: dict[int, int] = {}
        self._is_complete = False
        self._newest_pids = (0, 0)

    def is_stale(self) -> bool:
        """Whether some process has not been traced. Most new pids are threads, or gone already."""
        # Each pid is tested twice, since it is given out a moment before its process can be found.
        since, previous = self._newest_pids
        newest = int(proc.read("/proc/loadavg").split()[-1])
        self._newest_pids = previous, newest
        new_pids = range(since + 1, newest + 1)
        if newest < since or len(new_pids) > MAX_NEW_PIDS or any(map(_is_process, new_pids)):
            self._is_complete = False
        return not self._is_complete

    def refresh(self) -> None:
        with os.scandir("/proc") as entries:
            inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
        for pid, _ in self._inodes.items() - inodes.items():
            self._forget(pid)
        self._inodes = inodes
        for pid in sorted(inodes.keys() - self._leaders.keys()):
            # The process or its parent may end meanwhile.
            with suppress(*proc.GONE):
                self._trace(pid)
        self._is_complete = len(self._leaders) == len(inodes)

    def _trace(self, pid: int) -> None:
        ancestry: dict[int, int] = {}
        # The first process of a PID namespace has 0 for a parent.
        while (leader := self._leaders.get(pid) if pid else NO_LEADER) is None:
            if pid in ancestry or pid not in self._inodes:
                return
            status = proc.stat(pid)
            ancestry[pid] = status.started
            if status.session != pid and self._is_leader(status.session):
                pid = status.session
            elif status.parent == os.getpid():
                leader = pid
                break
            else:
                pid = status.parent
        self._leaders.update(dict.fromkeys(ancestry, leader))
        if leader != NO_LEADER:
            self.trees.setdefault(leader, {}).update(ancestry)

    def _is_leader(self, pid: int) -> bool:
        if pid in self._leaders:
            return self._leaders[pid] == pid
        return pid in self._inodes and proc.stat(pid).parent == os.getpid()

    def _forget(self, pid: int) -> None:
        if leader := self._leaders.pop(pid, NO_LEADER):
            del self.trees[leader][pid]
            if not self.trees[leader]:
                del self.trees[leader]


def _is_process(pid: int) -> bool:
    with suppress(OSError):
        time.clock_gettime(proc.cpu_clock(pid))
        return True
    return False
