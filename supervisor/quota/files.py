"""The space that files take. The slow counts are generators, which yield after each small step."""

import errno
import os
import stat
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import TypeAlias

from msgspec import Struct

from supervisor.quota import proc

# The least that an entry counts for, so that empty files are not free.
ENTRY_BYTES = 4096
# What Linux spends on an entry of a tmpfs.
INODE_BYTES = 1024
# Each level of a walk holds two descriptors of ours.
DEEPEST = 100
# Past this many, a deleted file counts once for each descriptor: remembering costs us memory.
REMEMBERED = 4096

_CHANGED_MEANWHILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)


class FileUsage(Struct, frozen=True):
    """Bytes, by the cap that they count against. With a `fault`, the rest is unknown."""

    disk: int = 0
    temp: int = 0
    memory: int = 0
    fault: str | None = None


Counting: TypeAlias = Generator[None, None, FileUsage]


class _TooDeepError(Exception):
    pass


def count_folders(folders: Sequence[str], key: str, cap: int) -> Counting:
    """Stops once past the cap, which bounds the work. What can't be measured is a fault."""
    used = 0
    for folder in folders:
        try:
            for size in _sizes(folder, None, 0):
                if (used := used + size) > cap:
                    return FileUsage(**{key: used}, fault=None)
                yield
        except PermissionError:
            return FileUsage(fault=f"{folder} holds a folder that cannot be read")
        except _TooDeepError:
            return FileUsage(fault=f"{folder} holds folders nested over {DEEPEST} deep")
    return FileUsage(**{key: used}, fault=None)


def _sizes(name: str, parent: int | None, depth: int) -> Iterator[int]:
    """By descriptor, so that no symlink is followed, even one swapped in during the walk."""
    try:
        found = os.stat(name, dir_fd=parent, follow_symlinks=False)
        if not stat.S_ISDIR(found.st_mode):
            # Each of a file's hard links takes its share.
            yield max(ENTRY_BYTES, found.st_blocks * 512 // max(1, found.st_nlink))
            return
        if depth > DEEPEST:
            raise _TooDeepError
        yield max(ENTRY_BYTES, found.st_blocks * 512)
        with ExitStack() as fds:
            folder = _open_folder(name, parent, fds)
            for entry in fds.enter_context(os.scandir(folder)):
                yield from _sizes(entry.name, folder, depth + 1)
    except OSError as fault:
        if fault.errno not in _CHANGED_MEANWHILE:
            raise


def _open_folder(name: str, parent: int | None, fds: ExitStack) -> int:
    pinned = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        path = f"/proc/self/fd/{pinned}"
        if not os.access(path, os.R_OK | os.X_OK):
            # The child's files are ours too, so what it closed we can open again.
            os.chmod(path, stat.S_IMODE(os.fstat(pinned).st_mode) | stat.S_IRUSR | stat.S_IXUSR)
        folder = os.open(path, os.O_RDONLY)
    finally:
        os.close(pinned)
    fds.callback(os.close, folder)
    return folder


def count_unlinked(processes: Iterable[str], kept: Sequence[str], temp: str | None) -> Counting:
    """Memfds and deleted files that these folders of /proc hold open. No walk finds them."""
    places = [("/memfd:", "memory"), *((f"{folder}/", "disk") for folder in kept)]
    places += [(f"{temp}/", "temp")] if temp else []
    used = {"disk": 0, "temp": 0, "memory": 0}
    seen: set[tuple[int, int]] = set()
    for process in processes:
        with suppress(*proc.GONE), os.scandir(f"{process}/fd") as entries:
            for entry in entries:
                yield
                with suppress(OSError):
                    found = entry.stat()
                    if found.st_nlink or (identity := (found.st_dev, found.st_ino)) in seen:
                        continue
                    if len(seen) < REMEMBERED:
                        seen.add(identity)
                    if key := _place(entry.path, places):
                        used[key] += found.st_blocks * 512
    return FileUsage(**used, fault=None)


def _place(link: str, places: Iterable[tuple[str, str]]) -> str | None:
    try:
        path = os.readlink(link)
    except OSError as fault:
        return "disk" if fault.errno == errno.ENAMETOOLONG else None
    return next((key for prefix, key in places if path.startswith(prefix)), None)


def filled(filesystem: int | str, entry_bytes: int) -> int:
    """All that is in use on a filesystem."""
    found = os.statvfs(filesystem)
    entries = found.f_files - found.f_ffree
    return (found.f_blocks - found.f_bfree) * found.f_frsize + entries * entry_bytes
