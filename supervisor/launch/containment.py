"""Check where a path leads by opening it, so that the file that was checked is the one used.

To "pin" a path is to open it with O_PATH. The descriptor keeps naming the same file, whatever is
renamed or replaced afterwards.
"""

import os
from collections.abc import Container
from contextlib import ExitStack

from supervisor.launch.values import PinnedPath, RefusedError


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def overlaps(one: str, other: str) -> bool:
    return is_within(one, other) or is_within(other, one)


def enclosing_folder(path: str, folders: Container[str]) -> str | None:
    """The innermost of `folders` that contains `path`. All must be absolute and normalised."""
    while path not in folders:
        if path in ("/", ""):
            return None
        path = path.rpartition("/")[0] or "/"
    return path


def _pin(path: str, fds: ExitStack, flags: int = 0) -> PinnedPath:
    """Open without reading, which is harmless even on a FIFO, and ask Linux where that led."""
    fd = os.open(path, os.O_PATH | flags)
    fds.callback(os.close, fd)
    return PinnedPath(os.readlink(f"/proc/self/fd/{fd}"), fd)


def pin_exactly(path: str, fds: ExitStack) -> PinnedPath:
    """Pin a path that had no symlink in it when it was approved, and must have none now."""
    pinned = _pin(path, fds)
    if pinned.path != path:
        raise _escape(f"{path} now leads to {pinned.path}. Remove the symlink")
    return pinned


def pin_inside(
    folder: PinnedPath, relative: str, what: str, fds: ExitStack, flags: int = 0
) -> PinnedPath:
    """Pin a command or cwd, which may pass through symlinks but must end inside `folder`."""
    try:
        pinned = _pin(f"/proc/self/fd/{folder.fd}/{relative}", fds, flags)
    except OSError as error:
        if is_within(os.path.realpath(f"{folder.path}/{relative}"), folder.path):
            raise RefusedError(f"{what} cannot be opened: {error.strerror}") from None
    else:
        if is_within(pinned.path, folder.path):
            return pinned
    raise _escape(f"{what} leads outside {folder.path}. Put a copy inside, in place of the symlink")


def _escape(message: str) -> RefusedError:
    return RefusedError(message, section="4.1", rule="path-escapes-plugin-root", final=True)
