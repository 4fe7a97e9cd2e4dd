"""Measure the space that files take. Slow counts are generators, which yield after each step."""

import errno
import os
import stat
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import TypeAlias

from msgspec import Struct

from supervisor.quota import proc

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


def count_unlinked(
    processes: Iterable[str], persistent: Sequence[str], temp: str | None
) -> Counting:
    """Count the memfds and deleted files that processes hold open, which no walk would find.

    `processes` are their folders in /proc.
    """
    prefixes = [("/memfd:", "memory"), *((f"{folder}/", "disk") for folder in persistent)]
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
