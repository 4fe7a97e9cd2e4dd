"""Read what /proc shows of one process.

psutil gives no session, anonymous memory or page tables, and reads several files where one will do.
Everything but `proportional` can be read of any process, even one that is not dumpable.
"""

import os
import re

from msgspec import Struct

_TICKS = os.sysconf("SC_CLK_TCK")
_AMOUNT = re.compile(rb"^(\w+):\s+(\d+) kB", re.MULTILINE)

# The errors of reading about a process that has ended, or is hidden from us.
GONE = (FileNotFoundError, ProcessLookupError, PermissionError)


class ProcStat(Struct, frozen=True):
    """The fields of /proc/PID/stat that the limits need.

    started      Its start time. With the pid, this identifies a process for good.
    cpu_seconds  Its own, and that of the children that it has reaped.
    folder       Where in /proc its memory and descriptors are. Once its main thread has exited,
                 that is under another thread.
    """

    parent: int
    session: int
    started: int
    threads: int
    cpu_seconds: float
    folder: str


class ProcMemory(Struct, frozen=True):
    """A process's memory that Linux cannot drop. Pages of files on disk are left out."""

    private: int
    shared: int
    page_tables: int


def read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(1 << 16)


def stat(pid: int) -> ProcStat:
    folder = f"/proc/{pid}"
    # The process chooses its own name, which comes before the last bracket.
    state, *rest = read(f"{folder}/stat").rpartition(b")")[2].split()
    parent, _, session = map(int, rest[:3])
    threads = int(rest[16])
    if state == b"Z" and threads > 1:
        folder += f"/task/{os.listdir(f'{folder}/task')[:2][-1]}"
    cpu_seconds = sum(map(int, rest[10:14])) / _TICKS
    started = int(rest[18])
    return ProcStat(parent, session, started, threads, cpu_seconds, folder)


def cpu_clock(pid: int) -> int:
    """The id of a process's CPU clock, as from clock_getcpuclockid(3).

    Reading that clock takes a microsecond, and no file.
    """
    return ~pid << 3 | 2


def resident(folder: str) -> ProcMemory:
    """A quick figure, in which a page counts in full for each process that shares it."""
    amounts = _read_amounts(f"{folder}/status")
    private = sum(amounts.get(key, 0) for key in (b"RssAnon", b"VmSwap", b"HugetlbPages"))
    return ProcMemory(private, amounts.get(b"RssShmem", 0), amounts.get(b"VmPTE", 0))


def proportional(folder: str) -> ProcMemory:
    """An exact figure, in which processes split a shared page. It costs a page table walk."""
    undivided = resident(folder)
    try:
        amounts = _read_amounts(f"{folder}/smaps_rollup")
        keys = (b"Pss_Anon", b"SwapPss", b"Private_Hugetlb", b"Shared_Hugetlb")
        private = sum(amounts[key] for key in keys)
        return ProcMemory(private, amounts[b"Pss_Shmem"], undivided.page_tables)
    except (PermissionError, KeyError):
        return undivided


def _read_amounts(path: str) -> dict[bytes, int]:
    return {key: int(amount) << 10 for key, amount in _AMOUNT.findall(read(path))}
