"""The processes of one launch: measure their CPU time and memory, and signal them."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from msgspec import Struct

from supervisor.quota import proc

# Between vfork and exec a process shows all of its parent's memory as its own.
VFORK_SECONDS = 0.02


class TreeSample(Struct, frozen=True):
    """One measurement of a tree. `folders` are those of its processes in /proc."""

    threads: int
    cpu_seconds: float
    folders: tuple[str, ...]


class ProcessTree:
    """The processes of one launch, each known by its pid and start time."""

    def __init__(self, leader: int, pid: int) -> None:
        self.leader = leader
        # bubblewrap and its init run none of the plugin's code.
        self._sandbox_pids = {leader, proc.stat(pid).parent} if pid != leader else set()
        self._members: dict[int, int] = {}
        self._clocks: list[int] = []
        self._cpu_ns = -1
        self.update({member: proc.stat(member).started for member in (*self._sandbox_pids, pid)})

    def update(self, members: Mapping[int, int]) -> bool:
        """Take these pids and start times as the members. Return whether that is a change."""
        if members == self._members:
            return False
        self._members = dict(members)
        self._clocks = [proc.cpu_clock(pid) for pid in members if pid not in self._sandbox_pids]
        return True

    def has_run(self) -> bool:
        """Whether it has run since the last call, without which it cannot have grown."""
        before = self._cpu_ns
        try:
            self._cpu_ns = sum(map(time.clock_gettime_ns, self._clocks))
        except OSError:
            return True
        return self._cpu_ns != before

    def sample(self) -> TreeSample:
        living = self._living()
        of_plugin = [status for pid, status in living.items() if pid not in self._sandbox_pids]
        return TreeSample(
            threads=sum(status.threads for status in of_plugin),
            cpu_seconds=sum(status.cpu_seconds for status in living.values()),
            folders=tuple(status.folder for status in of_plugin),
        )

    def signal(self, number: int) -> None:
        """Signal the process group, and then each member.

        The group comes first: no fork outruns that, and a namespace dies with its init.
        """
        with suppress(*proc.GONE):
            if proc.stat(self.leader).started == self._members.get(self.leader):
                os.killpg(self.leader, number)
        for pid in self._living():
            with suppress(*proc.GONE):
                os.kill(pid, number)

    def _living(self) -> dict[int, proc.ProcStat]:
        living = {}
        for pid, started in self._members.items():
            with suppress(*proc.GONE):
                if (status := proc.stat(pid)).started == started:
                    living[pid] = status
        return living


def memory_in_use(folders: Iterable[str], in_files: int, cap: int) -> int:
    """The memory of the processes at these folders of /proc, with `in_files` in tmpfs and memfds.

    The quick figure is never too low, so the exact one is worked out only if that is over `cap`.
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
