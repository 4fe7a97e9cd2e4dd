"""Keep a child from replacing the link to a granted file in its HOME.

Many programs save a file by renaming a new one over it. That would replace only the link: the
user's file would stay old, and the child would go on with a copy. So such a call fails, as it does
on the granted path itself. This prevents an accident, and guards nothing against a hostile child.
"""

import errno
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from supervisor.launch.linux.file_calls import accesses_of, pin_in_root
from supervisor.launch.linux.notifications import TrappedCall


class LinkGuard:
    """The interceptor that refuses to rename, replace or delete the symlinks at `paths`."""

    calls = "rename", "renameat", "renameat2", "unlink", "unlinkat"

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._names = set(map(os.path.basename, self._paths))

    def handle(self, call: TrappedCall) -> bool:
        if any(self._is_guarded(call.pid, access.path) for access in accesses_of(call)):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        return False

    def _is_guarded(self, pid: int, path: str) -> bool:
        if os.path.basename(path) in self._names:
            with suppress(OSError), ExitStack() as fds:
                if (fd := pin_in_root(pid, path, fds, os.O_NOFOLLOW)) is not None:
                    return os.readlink(f"/proc/self/fd/{fd}") in self._paths
        return False
