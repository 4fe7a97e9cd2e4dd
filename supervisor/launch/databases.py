"""Tell database files from others, and open them without costing this process its locks.

Linux drops all of a process's POSIX locks on a file when it closes *any* descriptor of that file.
A program that embeds plugsup may have the same database open, and would then corrupt it.
"""

import fcntl
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from supervisor.launch.containment import enclosing_folder
from supervisor.launch.grants import OpenedGrants
from supervisor.launch.values import PinnedPath

# A new database is an empty file, which only its name gives away.
_EXTENSIONS = (".db", ".db3", ".sqlite", ".sqlite3", ".duckdb", ".ddb")

# Our descriptors that cannot be closed yet, by their file's device and inode, and their mode.
_unclosed: dict[tuple[int, int, int], int] = {}
_lock = threading.Lock()


class GrantedDatabases(Struct, frozen=True):
    """The database files that a child is granted without their folders, and so their journals."""

    writable: list[PinnedPath]
    readable: list[PinnedPath]

    @classmethod
    def among(cls, granted: OpenedGrants) -> "GrantedDatabases":
        writable = [each for each in granted.writable if is_database(each.fd, each.path)]
        shown = {each.path for each in (*granted.readable, *granted.writable)}
        shown_alone = (
            each
            for each in granted.readable
            if not enclosing_folder(os.path.dirname(each.path), shown)
        )
        return cls(writable, [each for each in shown_alone if is_database(each.fd, each.path)])


def has_database_name(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def is_database(pinned_fd: int, name: str) -> bool:
    """Whether a file is SQLite's or DuckDB's."""
    if not stat.S_ISREG(os.fstat(pinned_fd).st_mode):
        return False
    if has_database_name(name):
        return True
    with suppress(OSError), opened_keeping_locks(pinned_fd, os.O_RDONLY) as fd:
        header = os.pread(fd, 16, 0)
        return header == b"SQLite format 3\0" or header[8:12] == b"DUCK"
    return False


@contextmanager
def opened_keeping_locks(pinned_fd: int, mode: int) -> Iterator[int]:
    """Open a pinned file. It is closed afterwards, or once nothing else here has it open."""
    status = os.fstat(pinned_fd)
    key = status.st_dev, status.st_ino, mode
    with _lock:
        if key not in _unclosed:
            _unclosed[key] = os.open(f"/proc/self/fd/{pinned_fd}", mode | os.O_NONBLOCK)
        try:
            yield _unclosed[key]
        finally:
            in_use = set(_files_open_elsewhere())
            for device, inode, each_mode in list(_unclosed):
                if (device, inode) not in in_use:
                    os.close(_unclosed.pop((device, inode, each_mode)))


def _files_open_elsewhere() -> Iterator[tuple[int, int]]:
    """The device and inode of each file through which this process could hold a lock."""
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - set(_unclosed.values()):
        with suppress(OSError):
            if not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH:
                status = os.fstat(fd)
                yield status.st_dev, status.st_ino
