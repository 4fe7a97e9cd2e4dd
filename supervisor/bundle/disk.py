"""The real file system."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import attrs

from supervisor.bundle.filesystem import FileKind

_KINDS = {stat.S_IFREG: FileKind.FILE, stat.S_IFDIR: FileKind.FOLDER, stat.S_IFLNK: FileKind.LINK}


@attrs.frozen
class DiskFileSystem:
    """Reads through folder descriptors, so a link swapped in after the check is not followed."""

    def absolute(self, path: str) -> str:
        # Not abspath: it folds ".." before the links in front of it are resolved.
        return path if path.startswith("/") else os.path.join(os.getcwd(), path)

    def kind(self, path: str) -> FileKind:
        return _KINDS.get(stat.S_IFMT(os.lstat(path).st_mode), FileKind.SPECIAL)

    def link_target(self, path: str) -> str:
        return os.readlink(path)

    def read(self, root: str, parts: Sequence[str], count: int) -> bytes:
        # A FIFO or terminal swapped in after the check must not block the open or adopt us.
        with _opened(root, parts, os.O_NONBLOCK | os.O_NOCTTY) as descriptor:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise OSError(errno.EINVAL, "Not a regular file")
            pieces = []
            while count and (piece := os.read(descriptor, min(count, 1 << 18))):
                pieces.append(piece)
                count -= len(piece)
            return b"".join(pieces)

    def names(self, root: str, parts: Sequence[str], count: int) -> list[str]:
        with _opened(root, parts, os.O_DIRECTORY) as descriptor, os.scandir(descriptor) as entries:
            return [entry.name for entry in islice(entries, count)]


@contextmanager
def _opened(root: str, parts: Sequence[str], last_flags: int) -> Iterator[int]:
    """Open one name at a time: O_NOFOLLOW only covers the last name of a path."""
    flags = os.O_RDONLY | os.O_NOFOLLOW
    descriptor = os.open(root, flags | os.O_DIRECTORY)
    try:
        for position, part in enumerate(parts, 1):
            extra = last_flags if position == len(parts) else os.O_DIRECTORY
            parent, descriptor = descriptor, os.open(part, flags | extra, dir_fd=descriptor)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)
