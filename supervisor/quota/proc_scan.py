"""Which processes belong to which launch: one listing of /proc serves every child."""

import os
import time
from contextlib import suppress

from supervisor.quota import proc

STRANGER = 0
# To try more new pids than this costs as much as to list them all.
FEW = 256


class ProcScan:
    """A process is traced once, when first seen, to the child of ours that it came from.

    That is the leader of its session, if we started that one: so an orphan is found in the landlock
    tier. Otherwise it is its parent's: in the namespace tier an orphan's parent is the init.
    """

    def __init__(self) -> None:
        # For each leader, its members' pids and start times.
        self.trees: dict[int, dict[int, int]] = {}
        # An entry of /proc gets a new inode when its pid is used again.
        self._inodes: dict[int, int] = {}
        self._leaders: dict[int, int] = {}
        self._is_complete = False
        # The newest pid at each of the last two askings.
        self._marks = (0, 0)

    def is_behind(self) -> bool:
        """Whether some process is untraced. Most new pids are threads, or are gone already."""
        # Each is tried twice, since a pid is given out a moment before its process can be found.
        since, newest = self._marks[0], int(proc.read("/proc/loadavg").split()[-1])
        self._marks = self._marks[1], newest
        if not 0 <= newest - since <= FEW or any(map(_is_process, range(since + 1, newest + 1))):
            self._is_complete = False
        return not self._is_complete

    def take(self) -> None:
        with os.scandir("/proc") as entries:
            inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
        for pid, _ in self._inodes.items() - inodes.items():
            self._forget(pid)
        self._inodes = inodes
        for pid in sorted(inodes.keys() - self._leaders.keys()):
            # It or its parent may end meanwhile.
            with suppress(*proc.GONE):
                self._trace(pid)
        self._is_complete = len(self._leaders) == len(inodes)

    def _trace(self, pid: int) -> None:
        line: dict[int, int] = {}
        # The first process of a PID namespace has 0 for a parent.
        while (leader := self._leaders.get(pid) if pid else STRANGER) is None:
            if pid in line or pid not in self._inodes:
                return
            found = proc.stat(pid)
            line[pid] = found.started
            if found.session != pid and self._is_leader(found.session):
                pid = found.session
            elif found.parent == os.getpid():
                leader = pid
                break
            else:
                pid = found.parent
        self._leaders.update(dict.fromkeys(line, leader))
        if leader != STRANGER:
            self.trees.setdefault(leader, {}).update(line)

    def _is_leader(self, pid: int) -> bool:
        if pid in self._leaders:
            return self._leaders[pid] == pid
        return pid in self._inodes and proc.stat(pid).parent == os.getpid()

    def _forget(self, pid: int) -> None:
        if leader := self._leaders.pop(pid, STRANGER):
            del self.trees[leader][pid]
            if not self.trees[leader]:
                del self.trees[leader]


def _is_process(pid: int) -> bool:
    try:
        time.clock_gettime(proc.cpu_clock(pid))
    except OSError:
        return False
    return True
