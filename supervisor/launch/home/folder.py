"""Read and change files in a child's HOME.

The child owns its HOME, and may be changing it at this moment. So each name is reached from a
descriptor, one step at a time, and no symlink is followed. Whatever the child has put in the way
stays there, and costs only that child what we would have put in its place.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from supervisor.launch.containment import read_regular_file
from supervisor.launch.values import PinnedPath
from supervisor.settings import MIB

# What plugsup keeps in a HOME. The child could change it, so nothing in it is trusted.
OWN_FOLDER = ".plugsup"
# A forged name could otherwise keep `remove_empty_parents` busy for hours.
MAX_DEPTH = 32


class ChildHome:
    """A child's HOME. Names are relative to it, and the methods raise OSError."""

    def __init__(self, pinned: PinnedPath) -> None:
        self.path, self._fd = pinned.path, pinned.fd

    @contextmanager
    def parent_of(self, name: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
        """Open the folder that holds `name`. Yields it, and the last part of the name."""
        *folders, last = parts = name.split("/")
        if {"", ".", ".."} & set(parts) or "\0" in name or len(parts) > MAX_DEPTH:
            raise FileNotFoundError(name)
        fd = os.dup(self._fd)
        try:
            for folder in folders:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(folder, 0o700, dir_fd=fd)
                outer, fd = fd, open_folder(folder, fd)
                os.close(outer)
            yield fd, last
        finally:
            os.close(fd)

    def has(self, name: str) -> bool:
        with suppress(OSError), self.parent_of(name) as (folder, last):
            return bool(os.lstat(last, dir_fd=folder))
        return False

    def read(self, name: str) -> bytes:
        """The content of a regular file, which is empty if there is nothing of the name."""
        with suppress(FileNotFoundError), self.parent_of(name) as (folder, last):
            return read_regular_file(last, MIB, folder)
        return b""

    def write(self, name: str, content: bytes) -> None:
        """Replace a file in one step, or remove it if `content` is empty."""
        with suppress(OSError):
            if content == self.read(name):
                return
        with self.parent_of(name, create=True) as (folder, last):
            if not content:
                os.unlink(last, dir_fd=folder)
                return
            draft = f".{os.urandom(8).hex()}"
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            try:
                with open(os.open(draft, flags, 0o600, dir_fd=folder), "wb") as file:
                    file.write(content)
                os.replace(draft, last, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)

    def remove_empty_parents(self, name: str) -> None:
        with suppress(OSError):
            while name := os.path.dirname(name):
                with self.parent_of(name) as (folder, last):
                    os.rmdir(last, dir_fd=folder)


def open_folder(name: str, parent: int) -> int:
    return os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
