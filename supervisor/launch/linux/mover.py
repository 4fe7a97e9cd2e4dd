"""Move and link files between a child's writable folders, which Landlock ABI 1 always refuses.

uv can't install a package without that. plugsup opens both folders, asks Linux where they are, and
makes the call on those descriptors, with no capability. Any other call goes on, for Landlock to
judge. This is for the landlock tier, where a child's paths are the host's.
"""

import ctypes
import os
from contextlib import ExitStack

from msgspec import Struct

from supervisor.launch.containment import enclosing_folder
from supervisor.launch.linux.notifications import TrappedCall, checked, libc, without_capabilities
from supervisor.launch.linux.seccomp import call_number
from supervisor.launch.values import LaunchSpec

_AT_FDCWD = -100
_PATH_BYTES = 4096
# RENAME_NOREPLACE and RENAME_EXCHANGE. RENAME_WHITEOUT would make a device.
_RENAME_FLAGS = 0b11


class _Entry(Struct, frozen=True):
    """A `name` in the folder that is open as `fd`, and lies at `folder`."""

    fd: int
    folder: str
    name: bytes


class Mover:
    """The interceptor of one child's renames and hard links."""

    calls = "rename", "renameat", "renameat2", "link", "linkat"

    def __init__(self, spec: LaunchSpec) -> None:
        self._writable = {pinned.path for pinned in spec.writable}

    def handle(self, call: TrappedCall) -> bool:
        if call.name in ("rename", "link"):
            old_at, new_at, (old_path, new_path, *_) = _AT_FDCWD, _AT_FDCWD, call.args
        else:
            old_at, old_path, new_at, new_path, *_ = call.args
        flags = call.args[4] & 0xFFFFFFFF if call.name in ("renameat2", "linkat") else 0
        is_link = call.name.startswith("link")
        if flags & ~(0 if is_link else _RENAME_FLAGS):
            return False
        with ExitStack() as fds, without_capabilities():
            try:
                old, new = _find(call, old_at, old_path, fds), _find(call, new_at, new_path, fds)
            except OSError:
                return False
            is_inside = all(enclosing_folder(each.folder, self._writable) for each in (old, new))
            if old.folder == new.folder or not is_inside:
                return False
            call.check_waiting()
            number = ctypes.c_long(call_number("linkat" if is_link else "renameat2"))
            checked(libc.syscall(number, old.fd, old.name, new.fd, new.name, flags))
        call.succeed()
        return True


def _find(call: TrappedCall, at: int, pointer: int, fds: ExitStack) -> _Entry:
    """Open the folder of a path that the call names, relative to its descriptor `at`."""
    path, _, _ = call.read(pointer, _PATH_BYTES).partition(b"\0")
    # With a slash at its end, Linux would follow a name that is a symlink.
    folder, name = os.path.split(path.rstrip(b"/"))
    at = ctypes.c_int(at).value
    start = b"/proc/%d/" % call.pid + (b"cwd" if at == _AT_FDCWD else b"fd/%d" % at)
    fd = os.open(os.path.join(start, folder), os.O_PATH | os.O_DIRECTORY)
    fds.callback(os.close, fd)
    real = os.readlink(f"/proc/self/fd/{fd}")
    if not os.path.samestat(os.fstat(fd), os.stat(real)):
        raise FileNotFoundError("through /proc, the path has led into another mount namespace")
    return _Entry(fd, real, name)
