"""Get sockets that belong to a child's network namespace.

Only a process inside can make one, and a raw one takes a capability that the shim does not have.
plugsup cannot go in, since it has threads. So a short-lived process does: helper.py.
"""

import fcntl
import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self, TypeAlias

import trio

HELPER_SECONDS = 10
BATCH = 32

_HELPER = os.path.join(os.path.dirname(__file__), "helper.py")
_SIOCGSKNS, _NS_GET_USERNS = 0x894C, 0xB701

# A socket's family, type and protocol.
SocketKind: TypeAlias = tuple[int, int, int]


class SocketHelper:
    """One run of helper.py. It starts at once, so that it can do so while the sandbox is built."""

    def __init__(self, python: str) -> None:
        self.python = python
        self._channel, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(self._channel).settimeout(HELPER_SECONDS)
            self._process = subprocess.Popen(
                [python, "-I", "-S", _HELPER],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={},
                start_new_session=True,
            )
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()
        self._process.kill()
        self._process.wait()

    def make(self, beside: socket.socket, kinds: Sequence[SocketKind]) -> list[socket.socket]:
        """Return new sockets in the namespace of the socket `beside`. Blocks; raises OSError."""
        with ExitStack() as namespaces:
            network = fcntl.ioctl(beside, _SIOCGSKNS)
            namespaces.callback(os.close, network)
            owner = fcntl.ioctl(network, _NS_GET_USERNS)
            namespaces.callback(os.close, owner)
            socket.send_fds(self._channel, [b"".join(map(bytes, kinds))], [owner, network])
        room = socket.CMSG_SPACE(4 * len(kinds))
        reply, ancillary, _, _ = self._channel.recvmsg(4096, room, socket.MSG_CMSG_CLOEXEC)
        self._process.wait()
        fds = [fd for _, _, data in ancillary for fd in memoryview(data).cast("i")]
        if len(fds) != len(kinds):
            for fd in fds:
                os.close(fd)
            raise OSError(reply.strip(b"\0").decode(errors="replace") or "no sockets were made")
        return [socket.socket(fileno=fd) for fd in fds]


class SpareSockets:
    """Unused TCP sockets of the namespace and family of `beside`, made in batches when needed."""

    def __init__(self, python: str, beside: socket.socket) -> None:
        self._python, self._beside = python, beside
        self._spare: list[socket.socket] = []
        self._lock = trio.Lock()

    async def take(self) -> socket.socket:
        async with self._lock:
            if not self._spare:
                await trio.to_thread.run_sync(self._refill)
            return self._spare.pop()

    def close(self) -> None:
        while self._spare:
            self._spare.pop().close()

    def _refill(self) -> None:
        kind = self._beside.family, socket.SOCK_STREAM, socket.IPPROTO_TCP
        with SocketHelper(self._python) as helper:
            self._spare = helper.make(self._beside, [kind] * BATCH)
