"""The processes of one launch: whether they have run, what they use, and signalling them."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from msgspec import Struct

from supervisor.quota import proc

# Between vfork and exec a process shows all of its parent's memory as its own.
VFORK_SECONDS = 0.02


class TreeSample(Struct, frozen=True):
    threads: int
    cpu_seconds: float
    folders: tuple[str, ...]


class ProcessTree:
    def __init__(self, leader: int, pid: int) -> None:
        self.leader = leader
        # bubblewrap and its init run none of the plugin's code.
        self._scaffold = {leader, proc.stat(pid).parent} if pid != leader else set()
        self._members: dict[int, int] = {}
        self._clocks: list[int] = []
        self._ran = -1
        self.update({each: proc.stat(each).started for each in (*self._scaffold, pid)})

    def update(self, members: Mapping[int, int]) -> bool:
        """Take these pids and start times as the members. Say whether that is a change."""
        if members == self._members:
            return False
        self._members = dict(members)
        self._clocks = [proc.cpu_clock(pid) for pid in members if pid not in self._scaffold]
        return True

    def has_run(self) -> bool:
        """Since the last asking. What has not run has not allocated, forked or written."""
        before = self._ran
        try:
            self._ran = sum(map(time.clock_gettime_ns, self._clocks))
        except OSError:
            return True
        return self._ran != before

    def sample(self) -> TreeSample:
        everyone = self._present()
        own = [found for pid, found in everyone.items() if pid not in self._scaffold]
        return TreeSample(
            threads=sum(found.threads for found in own),
            cpu_seconds=sum(found.cpu_seconds for found in everyone.values()),
            folders=tuple(found.folder for found in own),
        )

    def signal(self, number: int) -> None:
        """The group comes first: no fork outruns that, and a namespace dies with its init."""
        with suppress(*proc.GONE):
            if proc.stat(self.leader).started == self._members.get(self.leader):
                os.killpg(self.leader, number)
        for pid in self._present():
            with suppress(*proc.GONE):
                os.kill(pid, number)

    def _present(self) -> dict[int, proc.ProcStat]:
        present = {}
        for pid, started in self._members.items():
            with suppress(*proc.GONE):
                if (found := proc.stat(pid)).started == started:
                    present[pid] = found
        return present


def memory(folders: Iterable[str], in_files: int, cap: int) -> int:
    """What these processes use, with `in_files` bytes in a tmpfs or a memfd.

    The quick figure is never too low, so the exact one is only worked out when it matters.
    """

    def measure(read: Callable[[str], proc.ProcMemory]) -> list[proc.ProcMemory]:
        parts = []
        for folder in folders:
            with suppress(*proc.GONE):
                parts.append(read(folder))
        return parts

    def total(*parts: proc.ProcMemory) -> int:
        # Shared pages may be those very files, mapped.
        shared = max(in_files, sum(part.shared for part in parts))
        return shared + sum(part.private + part.page_tables for part in parts)

    quick = measure(proc.resident)
    if total(*quick) <= cap:
        return total(*quick)
    if (largest := max(map(total, quick), default=in_files)) > cap:
        return largest
    if (exact := total(*measure(proc.proportional))) > cap:
        time.sleep(VFORK_SECONDS)
        exact = total(*measure(proc.proportional))
    return max(largest, exact)
