"""Accept the connections to the daemon's socket, and serve each from its first line to its end.

The first line, the *hello*, names a command. After `connect` the gateway takes the connection over.
Any other command is for `ControlCommands`.
"""

import socket
import uuid
from collections import Counter
from contextlib import suppress
from typing import Any

import msgspec
import trio
from trio import to_thread

from supervisor.connect.address import PROTOCOL_VERSION, STOPPING
from supervisor.daemon.control import ControlCommands, DaemonHello, DaemonRefusalError, send_line
from supervisor.daemon.listener import DaemonListener, PeerIdentity
from supervisor.daemon.retirement import Retirement
from supervisor.gateway import serve_connection
from supervisor.kernel import Caller, Kernel
from supervisor.kernel.model.events import Notifier

# What a member of the daemon's group may do.
GROUP_COMMANDS = ("connect", "status", "describe")
HELLO_SECONDS = 5
HELLO_BYTES = 32 * 1024
# Connections at once. Each kind has its own, so that agents cannot lock an operator out.
MAX_CONNECTIONS = {"agents": 256, "log readers": 16, "commands": 32}
# Connections that have yet to send their hello.
MAX_UNIDENTIFIED = 128
_KINDS = {"connect": "agents", "logs": "log readers"}


class Acceptor:
    """Serves the listening socket, within the limits on who may connect and how many."""

    def __init__(
        self,
        kernel: Kernel,
        listener: DaemonListener,
        control: ControlCommands,
        retirement: Retirement,
    ) -> None:
        self._kernel, self._listener, self._control = kernel, listener, control
        self._retirement = retirement
        self._unidentified = trio.Semaphore(MAX_UNIDENTIFIED)
        self._open_by_kind: Counter[str] = Counter()
        self.agents: set[trio.SocketStream] = set()
        self._agent_left = Notifier()
        self._is_closing = False

    async def accept(self, clients: trio.Nursery) -> None:
        """Accept until cancelled. The connections are served in `clients`, and outlast this."""
        listening = self._listener.socket
        listening.setblocking(False)
        try:
            while True:
                await self._unidentified.acquire()
                await trio.lowlevel.wait_readable(listening)
                try:
                    clients.start_soon(self._handle, listening.accept()[0])
                except OSError:  # Most likely out of descriptors, until someone leaves.
                    self._unidentified.release()
                    await trio.sleep(0.1)
        finally:
            # Never shut down: systemd keeps its copy open, to queue clients for the next daemon.
            listening.close()

    def stop_reading(self) -> None:
        """Take no more requests than those that have come.

        An agent's next write fails, which tells its bridge that the request was never read.
        """
        self._is_closing = True
        for stream in self.agents:
            with suppress(OSError):
                stream.socket.shutdown(socket.SHUT_RD)

    async def drain_agents(self) -> None:
        """Take no more requests, and wait until those that came are answered."""
        self.stop_reading()
        while self.agents:
            await self._agent_left.wait()

    async def _handle(self, connection: socket.socket) -> None:
        peer = PeerIdentity.of(connection)
        async with trio.SocketStream(trio.socket.from_stdlib_socket(connection)) as stream:
            try:
                with suppress(trio.BrokenResourceError, trio.TooSlowError):  # The client's doing.
                    await self._serve(stream, peer)
            except DaemonRefusalError as refusal:
                with suppress(trio.BrokenResourceError, trio.TooSlowError):
                    await send_line(stream, {"error": str(refusal)})
            except Exception as bug:  # It costs one client its connection, and no other.
                self._kernel.report_bug("a connection", bug)

    async def _serve(self, stream: trio.SocketStream, peer: PeerIdentity) -> None:
        try:
            if not self._listener.admits(peer):
                raise DaemonRefusalError("this daemon is another user's. Start one of your own")
            with trio.fail_after(HELLO_SECONDS):
                hello = _read_hello(await _first_line(stream))
        finally:
            self._unidentified.release()
        if not (peer.is_operator or hello.command in GROUP_COMMANDS):
            raise DaemonRefusalError("only the daemon's own user and root may do that. Use sudo")
        kind = _KINDS.get(hello.command, "commands")
        if self._open_by_kind[kind] >= (limit := MAX_CONNECTIONS[kind]):
            raise DaemonRefusalError(f"the daemon already serves {limit} {kind}. Close one")
        self._open_by_kind[kind] += 1
        try:
            if hello.command == "connect":
                await self._serve_agent(stream, peer, hello)
            else:
                await self._control.serve(stream, hello)
        finally:
            self._open_by_kind[kind] -= 1

    async def _serve_agent(
        self, stream: trio.SocketStream, peer: PeerIdentity, hello: DaemonHello
    ) -> None:
        if self._is_closing:
            raise DaemonRefusalError(STOPPING)
        self.agents.add(stream)
        try:
            # In a thread, because the path may lie on a network mount that hangs.
            claimed = hello.workspace
            folder = await to_thread.run_sync(peer.vet_workspace, claimed, abandon_on_cancel=True)
            caller = Caller(f"uid {peer.user} pid {peer.pid}", uuid.uuid4().hex, folder)
            limits = {"message_bytes": self._kernel.limits.message_bytes}
            if self._retirement.note_agent(hello.release):
                limits["gives_way"] = True
            await send_line(stream, {"result": limits})
            fd = stream.socket.fileno()
            await serve_connection(self._kernel, fd, fd, caller)
        finally:
            self.agents.discard(stream)
            self._agent_left.notify()


async def _first_line(stream: trio.SocketStream) -> bytes:
    line = b""
    while b"\n" not in line and len(line) < HELLO_BYTES:
        if not (chunk := await stream.receive_some(HELLO_BYTES)):
            break
        line += chunk
    return line


def _read_hello(line: bytes) -> DaemonHello:
    with suppress(ValueError, RecursionError):
        members = msgspec.json.decode(line, type=dict[str, Any])
        if members.get("version", PROTOCOL_VERSION) != PROTOCOL_VERSION:
            raise DaemonRefusalError("the daemon is of another version of plugsup. Restart it")
        return msgspec.convert(members, DaemonHello)
    raise DaemonRefusalError("this is a plugsup daemon's socket. Reach it with `plugsup connect`")
