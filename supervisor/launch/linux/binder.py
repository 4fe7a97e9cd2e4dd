"""Keep a child that shares the host's abstract socket names from listening on one.

The host's programs would trust whatever listens on @/tmp/.X11-unix/X0. Landlock does not guard
those names, and seccomp can't read an address, so plugsup makes the child's calls for it.
"""

import ctypes
import errno
import os
import socket
import weakref
from contextlib import ExitStack
from functools import partial

from supervisor.launch.linux import landlock
from supervisor.launch.linux.connector import UNIX_FAMILY, kept, read_address, socket_family
from supervisor.launch.linux.notifications import TrappedCall, checked, libc, without_capabilities
from supervisor.launch.values import LaunchSpec


class Binder:
    """The interceptor of one child's `bind` calls, in the landlock tier.

    Each is made in a new thread, which first gives up its capabilities and the right to make a
    socket outside the child's writable folders. Linux keeps both for each thread.
    """

    calls = ("bind",)

    def __init__(self, spec: LaunchSpec) -> None:
        with ExitStack() as fds:
            self._ruleset = os.dup(landlock.binding_ruleset(spec, fds))
        weakref.finalize(self, os.close, self._ruleset)

    def handle(self, call: TrappedCall) -> bool:
        call.answer_in_thread(partial(self._bind, call))
        return True

    def _bind(self, call: TrappedCall) -> None:
        address = read_address(call)
        with ExitStack() as fds:
            fd = kept(call.copy_fd(call.args[0]), fds)
            if socket_family(fd) == socket.AF_UNIX:
                address = _for_us(call, address, fds)
                umask = int(call.status("Umask"), 8)
                os.fchmod(fd, os.fstat(fd).st_mode & 0o777 & ~umask)  # The file takes this mode.
            with without_capabilities():
                landlock.restrict_thread(self._ruleset)
                checked(libc.bind(fd, address, len(address)))


class ListenGuard:
    """The interceptor of a child's `listen` calls, in the namespace tier with the host's network.

    plugsup can't `bind` for that child, whose paths are not ours. But a socket's name is for good.
    """

    calls = ("listen",)

    def handle(self, call: TrappedCall) -> bool:
        call.answer_in_thread(partial(self._listen, call))  # Closing a socket may block.
        return True

    def _listen(self, call: TrappedCall) -> None:
        with ExitStack() as fds:
            fd = kept(call.copy_fd(call.args[0]), fds)
            start = ctypes.create_string_buffer(len(UNIX_FAMILY) + 1)
            checked(libc.getsockname(fd, start, ctypes.byref(ctypes.c_uint(len(start)))))
            # A socket with no name yet looks the same, and might get one before our call.
            if start.raw == UNIX_FAMILY + b"\0":
                raise _abstract_name()
            checked(libc.listen(fd, ctypes.c_int(call.args[1])))


def _for_us(call: TrappedCall, address: bytes, fds: ExitStack) -> bytes:
    """The Unix address that means to us what this one means to the child."""
    family, name = address[: len(UNIX_FAMILY)], address[len(UNIX_FAMILY) :]
    if not name or name.startswith(b"\0"):  # With no name, Linux would choose an abstract one.
        raise _abstract_name()
    if name.startswith(b"/"):
        return address
    cwd = kept(os.open(f"/proc/{call.pid}/cwd", os.O_PATH), fds)
    return family + b"/proc/self/fd/%d/" % cwd + name.partition(b"\0")[0]


def _abstract_name() -> OSError:
    return OSError(errno.EACCES, "an abstract name")
