"""What the loader needs from a file system."""

import enum
from collections.abc import Sequence
from typing import Protocol


class FileKind(enum.Enum):
    FILE = "a file"
    FOLDER = "a folder"
    LINK = "a symlink"
    SPECIAL = "a pipe, socket or device"


class FileSystem(Protocol):
    """Primitives over POSIX paths. They raise `OSError` as the `os` functions do.

    `read` and `names` must follow no link from `root` down. The loader resolves links itself and
    checks the result; refusing links here is what makes that check still true at the read.
    """

    def absolute(self, path: str) -> str:
        """Anchor a relative path, resolving nothing."""

    def kind(self, path: str) -> FileKind:
        """Tell what is at an absolute path, without following a link there."""

    def link_target(self, path: str) -> str:
        """Return the text of the link at an absolute path."""

    def read(self, root: str, parts: Sequence[str], count: int) -> bytes:
        """Return at most `count` bytes from the start of a regular file, without blocking."""

    def names(self, root: str, parts: Sequence[str], count: int) -> list[str]:
        """Return at most `count` of the names in a folder, in any order."""
