"""Count the space that children's files take, on a tenth of a core for all of them together.

A count is slow, so it is a generator that yields after each step. A `UsageCounter` repeats one
count, and the thread of the `DiskMonitor` lets the counters take turns.
"""

import errno
import os
import stat
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import TypeAlias

from msgspec import Struct

from supervisor.quota import proc
from supervisor.quota.polling import PollingThread

INTERVAL_SECONDS, ROUND_SECONDS, TURN_SECONDS = 0.09, 0.01, 0.002
# The least that a file or folder counts for, so that empty files are not free.
ENTRY_BYTES = 4096
# What Linux spends on an entry of a tmpfs.
INODE_BYTES = 1024
# Each level of a walk holds two descriptors of ours.
MAX_DEPTH = 100
# Past this many, a deleted file counts once for each descriptor: remembering costs us memory.
MAX_REMEMBERED = 4096

_CHANGED_MEANWHILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)


class FileUsage(Struct, frozen=True):
    """Bytes, by the cap that they count against. If there is an `error`, they are unknown."""

    disk: int = 0
    temp: int = 0
    memory: int = 0
    error: str | None = None


Counting: TypeAlias = Generator[None, None, FileUsage]


class _TooDeepError(Exception):
    """Folders are nested more than MAX_DEPTH deep."""


def count_folders(folders: Sequence[str], key: str, cap: int) -> Counting:
    """Count the files in `folders` as usage of the cap named `key`.

    The count stops once it is past `cap`, which bounds the work.
    """
    used = 0
    for folder in folders:
        try:
            for size in _sizes(folder, None, 0):
                if (used := used + size) > cap:
                    return FileUsage(**{key: used}, error=None)
                yield
        except PermissionError:
            return FileUsage(error=f"{folder} holds a folder that cannot be read")
        except _TooDeepError:
            return FileUsage(error=f"{folder} holds folders nested over {MAX_DEPTH} deep")
    return FileUsage(**{key: used}, error=None)


def _sizes(name: str, parent: int | None, depth: int) -> Iterator[int]:
    """Yield the size of each entry in a tree.

    The walk is by descriptor, so it follows no symlink, even one that is swapped in meanwhile.
    """
    try:
        status = os.stat(name, dir_fd=parent, follow_symlinks=False)
        if not stat.S_ISDIR(status.st_mode):
            # Each of a file's hard links takes its share.
            yield max(ENTRY_BYTES, status.st_blocks * 512 // max(1, status.st_nlink))
            return
        if depth > MAX_DEPTH:
            raise _TooDeepError
        yield max(ENTRY_BYTES, status.st_blocks * 512)
        with ExitStack() as fds:
            folder = _open_folder(name, parent, fds)
            for entry in fds.enter_context(os.scandir(folder)):
                yield from _sizes(entry.name, folder, depth + 1)
    except OSError as error:
        if error.errno not in _CHANGED_MEANWHILE:
            raise


def _open_folder(name: str, parent: int | None, fds: ExitStack) -> int:
    pinned = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        path = f"/proc/self/fd/{pinned}"
        if not os.access(path, os.R_OK | os.X_OK):
            # The child's files are ours too, so we can restore a permission that it took away.
            os.chmod(path, stat.S_IMODE(os.fstat(pinned).st_mode) | stat.S_IRUSR | stat.S_IXUSR)
        folder = os.open(path, os.O_RDONLY)
    finally:
        os.close(pinned)
    fds.callback(os.close, folder)
    return folder


def count_unlinked(processes: Iterable[str], disk: Sequence[str], temp: str | None) -> Counting:
    """Count the memfds and deleted files that processes hold open, which no walk would find.

    `processes` are their folders in /proc. `disk` and `temp` are the folders under those caps.
    """
    prefixes = [("/memfd:", "memory"), *((f"{folder}/", "disk") for folder in disk)]
    prefixes += [(f"{temp}/", "temp")] if temp else []
    used = {"disk": 0, "temp": 0, "memory": 0}
    seen: set[tuple[int, int]] = set()
    for process in processes:
        with suppress(*proc.GONE), os.scandir(f"{process}/fd") as entries:
            for entry in entries:
                yield
                with suppress(OSError):
                    status = entry.stat()
                    if status.st_nlink or (identity := (status.st_dev, status.st_ino)) in seen:
                        continue
                    if len(seen) < MAX_REMEMBERED:
                        seen.add(identity)
                    if key := _cap_of(entry.path, prefixes):
                        used[key] += status.st_blocks * 512
    return FileUsage(**used, error=None)


def _cap_of(link: str, prefixes: Iterable[tuple[str, str]]) -> str | None:
    """The cap that an open file counts against, by the path that its link in /proc shows."""
    try:
        path = os.readlink(link)
    except OSError as error:
        return "disk" if error.errno == errno.ENAMETOOLONG else None
    return next((key for prefix, key in prefixes if path.startswith(prefix)), None)


def used_bytes(filesystem: int | str, entry_bytes: int) -> int:
    """The bytes in use on a whole filesystem, with `entry_bytes` added for each inode."""
    status = os.statvfs(filesystem)
    entries = status.f_files - status.f_ffree
    return (status.f_blocks - status.f_bfree) * status.f_frsize + entries * entry_bytes


class UsageCounter:
    """Repeats one count of files, and keeps its last result. Calls `listeners` when that changes.

    After a count it rests for REST_SECONDS, plus REST_FACTOR times as long as the count took.
    """

    REST_SECONDS, REST_FACTOR = 0.1, 20

    def __init__(self, count: Callable[[], Counting]) -> None:
        self.usage = FileUsage()
        self.listeners: set[Callable[[], None]] = set()
        self.cpu_seconds = 0.0
        self._count = count
        self._rests_until = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._rests_until

    def count_now(self) -> None:
        """Count to the end, in the caller's thread."""
        for _ in self.recount():
            pass

    def recount(self) -> Iterator[None]:
        """Count once, in small steps."""
        self.cpu_seconds = 0.0
        usage = yield from self._count()
        rest = self.REST_SECONDS + self.REST_FACTOR * self.cpu_seconds
        self._rests_until = time.monotonic() + rest
        if usage != self.usage:
            self.usage = usage
            for listener in list(self.listeners):
                listener()


class FolderCounter(UsageCounter):
    """Counts the files in `folders` against the cap named `key`.

    It walks them seldom, unless their filesystem has grown by enough to put them over the cap.
    """

    REST_SECONDS, REST_FACTOR = 1.0, 200

    def __init__(self, folders: Sequence[str], key: str, cap: int) -> None:
        super().__init__(self._walk)
        self.folders, self._key, self._cap = folders, key, cap
        self._used_before: dict[str, int] = {}

    def is_due(self) -> bool:
        now = self._measure_filesystems()
        growth = sum(max(0, now[folder] - self._used_before.get(folder, 0)) for folder in now)
        return super().is_due() or self.usage.disk + self.usage.temp + growth > self._cap

    def _walk(self) -> Counting:
        self._used_before = self._measure_filesystems()
        return count_folders(self.folders, self._key, self._cap)

    def _measure_filesystems(self) -> dict[str, int]:
        """The bytes in use on the filesystem of each folder."""
        used = {}
        for folder in self.folders:
            with suppress(OSError):
                used[folder] = used_bytes(folder, ENTRY_BYTES)
        return used


class DiskMonitor:
    """Runs the counts that were requested, for ROUND_SECONDS in each round.

    They take short turns, so that one plugin's million files do not hide another's growth.
    """

    def __init__(self) -> None:
        self._requested: set[UsageCounter] = set()
        self._turns: deque[tuple[UsageCounter, Iterator[None]]] = deque()
        self.thread = PollingThread(
            "disk monitor", INTERVAL_SECONDS, self._round, lambda: self._requested or self._turns
        )

    def request(self, *counters: UsageCounter) -> None:
        self._requested.update(counters)
        self.thread.wake()

    def _round(self) -> None:
        deadline = time.thread_time() + ROUND_SECONDS
        for counter in self._requested - {counter for counter, _ in self._turns}:
            if not counter.listeners or counter.is_due():
                self._requested.discard(counter)
                self._turns.append((counter, counter.recount()))
        while self._turns and (now := time.thread_time()) < deadline:
            counter, steps = self._turns.popleft()
            if not counter.listeners:
                continue
            try:
                for _ in steps:
                    if time.thread_time() > now + TURN_SECONDS:
                        counter.cpu_seconds += TURN_SECONDS
                        self._turns.append((counter, steps))
                        break
            except OSError:
                self._requested.add(counter)
