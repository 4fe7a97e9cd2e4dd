"""Make a child's `bind` calls for it, so that it can't take an abstract socket name of the host's.

In the landlock tier a child shares those names with the host, whose programs would trust whatever
listens on @/tmp/.X11-unix/X0. Landlock does not guard them, and seccomp can't read an address.

plugsup binds the child's socket in a new thread, which first gives up its capabilities and the
right to make a socket outside the child's writable folders. Linux keeps both for each thread.
"""

import errno
import os
import socket
import threading
import weakref
from contextlib import ExitStack

from supervisor.launch.linux import landlock
from supervisor.launch.linux.connector import UNIX_FAMILY, read_address, socket_family
from supervisor.launch.linux.notifications import TrappedCall, checked, libc, without_capabilities
from supervisor.launch.values import LaunchSpec


class Binder:
    """The interceptor of one child's `bind` calls."""

    calls = ("bind",)

    def __init__(self, spec: LaunchSpec) -> None:
        with ExitStack() as fds:
            self._ruleset = os.dup(landlock.binding_ruleset(spec, fds))
        weakref.finalize(self, os.close, self._ruleset)

    def handle(self, call: TrappedCall) -> bool:
        address = read_address(call)
        with ExitStack() as fds:
            fds.callback(os.close, fd := call.copy_fd(call.args[0]))
            if socket_family(fd) == socket.AF_UNIX:
                address = _for_us(call, address, fds)
                umask = int(call.status("Umask"), 8)
                os.fchmod(fd, os.fstat(fd).st_mode & 0o777 & ~umask)  # The file takes this mode.
            thread = threading.Thread(target=self._bind, args=(call, fd, address), daemon=True)
            thread.start()
            thread.join()
        return True

    def _bind(self, call: TrappedCall, fd: int, address: bytes) -> None:
        try:
            with without_capabilities():
                landlock.restrict_thread(self._ruleset)
                checked(libc.bind(fd, address, len(address)))
        except OSError as error:
            call.fail(error.errno or errno.EIO)
        else:
            call.succeed()


def _for_us(call: TrappedCall, address: bytes, fds: ExitStack) -> bytes:
    """The Unix address that means to us what this one means to the child."""
    family, name = address[: len(UNIX_FAMILY)], address[len(UNIX_FAMILY) :]
    if name.startswith(b"\0"):
        raise OSError(errno.EACCES, "an abstract name")
    if not name or name.startswith(b"/"):
        return address
    fds.callback(os.close, cwd := os.open(f"/proc/{call.pid}/cwd", os.O_PATH))
    return family + b"/proc/self/fd/%d/" % cwd + name.partition(b"\0")[0]
