"""What must not pile up: processes, zombies, descriptors and memory."""

import ctypes
import os
import statistics
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from bench.soak.findings import BreachError, eventually

PR_SET_CHILD_SUBREAPER = 36
# Well below the time after which a subject's leftovers end by themselves.
GRACE = 20
MIB = 1 << 20
# A shorter life is all warm-up.
JUDGED_SECONDS = 20
# In a shorter life, the daemon's bounded log is still filling, and its heap finding its size.
WARM_SECONDS = 600
GROWTH_WHILE_WARMING, GROWTH = 8 * MIB, 2 * MIB


def adopt_orphans() -> None:
    """Whatever loses its parent becomes our child, so nothing can leave our sight."""
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("the soak cannot become a subreaper")


def orphans(started: Collection[int]) -> list[psutil.Process]:
    """Those that are dead are reaped, as init would."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error, ChildProcessError):
            # A process of our own is ours a moment before we know its pid.
            if child.pid in started or " -m supervisor " in _line(child):
                continue
            if os.waitpid(child.pid, os.WNOHANG)[0] == 0:
                found.append(child)
    return found


def sleepers(mark: str) -> list[psutil.Process]:
    family = psutil.Process().children(recursive=True)
    return [
        each for each in family if (line := _line(each))[:6] == "sleep " and line.endswith(mark)
    ]


async def await_end(processes: list[psutil.Process]) -> None:
    def alive() -> list[str]:
        return [f"{each.pid} {_line(each)}" for each in processes if _is_alive(each)]

    if not await eventually(lambda: not alive(), GRACE):
        raise BreachError("orphan", f"these outlived their owner: {alive()}")


def end_all() -> None:
    """All are the soak's own descendants, and psutil refuses a pid that has been reused."""
    for each in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            each.kill()


class Vitals:
    """Of one life of the daemon."""

    def __init__(self, pid: int) -> None:
        self.process = psutil.Process(pid)
        self.fds: list[int] = []
        self._began = time.monotonic()
        self._processes = 0
        self._memory: list[tuple[float, int]] = []

    @property
    def memory(self) -> int:
        return self._memory[-1][1] if self._memory else 0

    def sample(self) -> None:
        with suppress(psutil.Error):
            memory = self.process.memory_info()
            self._memory.append((time.monotonic() - self._began, memory.rss - memory.shared))

    async def census(self, children: int, started: Collection[int]) -> None:
        """With every child running and no fault under way, all must be as it was at first."""
        daemon = self.process
        if not await eventually(lambda: not orphans(started), GRACE):
            raise BreachError("orphan", str(list(map(_line, orphans(started)))))
        if not await eventually(lambda: not self._zombies(), GRACE):
            raise BreachError("zombie", f"the daemon has not reaped {self._zombies()}")
        if not await eventually(lambda: len(daemon.children()) == children, GRACE):
            raise BreachError(
                "orphan", f"{len(daemon.children())} processes for {children} children"
            )
        self._processes = self._processes or len(daemon.children(recursive=True))
        if not await eventually(lambda: len(daemon.children(True)) <= self._processes, GRACE):
            raise BreachError("orphan", f"its tree has grown from {self._processes} processes")
        # The least of several looks, since the daemon's watch opens files for a moment.
        counts: list[int] = []

        def is_level() -> bool:
            counts.append(daemon.num_fds())
            return min(counts) <= self.fds[0] if self.fds else len(counts) == 5

        await eventually(is_level, GRACE)
        self.fds.append(min(counts))
        if self.fds[-1] > self.fds[0]:
            raise BreachError("leaked-fd", f"{self.fds[-1]} descriptors, from {self.fds[0]}")

    def summary(self) -> dict:
        """Memory is compared between the two ends of the last two thirds of the life."""
        seconds = self._memory[-1][0] if self._memory else 0
        found = {"seconds": round(seconds), "descriptors": self.fds, "memory": None}
        if seconds >= JUDGED_SECONDS:
            settled = [size for at, size in self._memory if at >= seconds / 3]
            part = max(1, len(settled) // 4)
            early, late = map(statistics.median_low, (settled[:part], settled[-part:]))
            allowed = GROWTH if seconds >= WARM_SECONDS else GROWTH_WHILE_WARMING
            series = [size for _, size in self._memory[::10]]
            found["memory"] = {"early": early, "late": late, "allowed": allowed, "series": series}
        return found

    def _zombies(self) -> list[int]:
        return [each.pid for each in self.process.children(recursive=True) if not _is_alive(each)]


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _line(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""
