"""One process, as /proc shows it.

psutil has no session, anonymous memory or page tables, and reads several files where one will do.
All but `proportional` can be read of any process, dumpable or not.
"""

import os
import re

from msgspec import Struct

_TICKS = os.sysconf("SC_CLK_TCK")
_AMOUNT = re.compile(rb"^(\w+):\s+(\d+) kB", re.MULTILINE)

# What reading about a process raises once it has ended, or is hidden from us.
GONE = (FileNotFoundError, ProcessLookupError, PermissionError)


class ProcStat(Struct, frozen=True):
    parent: int
    session: int
    # With the pid, this names a process for good.
    started: int
    threads: int
    # Its own, and that of the children that it has reaped.
    cpu_seconds: float
    # Where its memory and descriptors show: not under its pid, once the main thread has exited.
    folder: str


class ProcMemory(Struct, frozen=True):
    """What Linux cannot drop. Pages of files on disk are left out, since it can."""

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
    return ProcStat(parent, session, int(rest[18]), threads, cpu_seconds, folder)


def cpu_clock(pid: int) -> int:
    """The id that clock_getcpuclockid(3) gives. Reading it takes a microsecond, and no file."""
    return ~pid << 3 | 2


def resident(folder: str) -> ProcMemory:
    """Quick, but a page counts in full for each process that shares it."""
    found = _amounts(f"{folder}/status")
    private = sum(found.get(key, 0) for key in (b"RssAnon", b"VmSwap", b"HugetlbPages"))
    return ProcMemory(private, found.get(b"RssShmem", 0), found.get(b"VmPTE", 0))


def proportional(folder: str) -> ProcMemory:
    """A page is divided among those who share it. Linux walks the page tables for this."""
    whole = resident(folder)
    try:
        found = _amounts(f"{folder}/smaps_rollup")
        keys = (b"Pss_Anon", b"SwapPss", b"Private_Hugetlb", b"Shared_Hugetlb")
        return ProcMemory(sum(found[key] for key in keys), found[b"Pss_Shmem"], whole.page_tables)
    except (PermissionError, KeyError):
        return whole


def _amounts(path: str) -> dict[bytes, int]:
    return {key: int(amount) << 10 for key, amount in _AMOUNT.findall(read(path))}
