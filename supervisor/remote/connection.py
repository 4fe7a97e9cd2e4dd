"""One connection to a remote server, with the pipes and the ending of a process."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress

import trio

from supervisor.bundle import RemoteServer
from supervisor.egress import Dialer, tls_context
from supervisor.ipc import BufferBudget, Valve, Wire
from supervisor.launch import ExitStatus
from supervisor.remote.credentials import OAuthCredentials
from supervisor.remote.headers import ProtocolHeaders, configured_headers
from supervisor.remote.inbox import Inbox
from supervisor.remote.library_logs import mute_library_logs
from supervisor.remote.network import open_pool
from supervisor.remote.outgoing import RemoteConnectionError
from supervisor.remote.relay import SdkRelay
from supervisor.remote.transport import GuardedTransport

BACKLOG_BYTES = 64 * 1024
# Time for the kernel to read the replies that came before the end.
FLUSH_SECONDS = 0.5


class RemoteConnection:
    """`headers` are the user's, with secrets filled in. Its owner must call `close`."""

    def __init__(
        self,
        server: RemoteServer,
        headers: Mapping[str, str],
        dialer: Dialer,
        environ: Mapping[str, str],
        message_bytes: int,
        bearer: OAuthCredentials | None = None,
    ) -> None:
        self._bearer = bearer
        self._server = server
        self._headers = headers
        self._dialer = dialer
        self._environ = environ
        self._message_bytes = message_bytes
        self._verdict: str | None = None
        self._relaying = trio.CancelScope()
        self._is_attended = False
        self._ended = trio.Event()
        lines, self.stdin, self.stdout, replies, self.stderr, self._notes = _three_pipes()
        self._our_ends = [lines, replies, self._notes]
        self._kernel_ends = [self.stdin, self.stdout, self.stderr]
        # The valve bounds this queue, so the budget need not.
        self._wire = Wire(lines, replies, BACKLOG_BYTES, BufferBudget(sys.maxsize), Valve())

    async def attend(self) -> str:
        """Relay until the connection is of no more use, and say why."""
        self._is_attended = True
        try:
            try:
                with self._relaying, mute_library_logs():
                    await self._relay()
            except RemoteConnectionError as error:
                self._end(str(error))
            except Exception as error:  # Its text might quote a header or a body.
                self._end(f"its connection failed ({_kind(error)})")
            if self._our_ends:
                with trio.move_on_after(FLUSH_SECONDS):
                    await self._wire.flush()
            return self._verdict or "its connection was closed"
        finally:
            # No checkpoint follows, so the caller has the verdict before `wait` returns.
            self._ended.set()

    async def wait(self) -> None:
        await self._ended.wait()

    async def stop(self, grace: float) -> None:
        """The session is ended as `attend` unwinds, whether this or its caller cancels it."""
        self._relaying.cancel()
        if self._is_attended:
            with trio.move_on_after(grace):
                await self.wait()

    async def kill(self) -> ExitStatus:
        self._relaying.cancel()
        if self._is_attended:
            with trio.CancelScope(shield=True):
                await self.wait()
        self._ended.set()
        _close_all(self._our_ends)
        return ExitStatus(1 if self._verdict else 0)

    async def close(self) -> None:
        await self.kill()
        _close_all(self._kernel_ends)

    async def _relay(self) -> None:
        await trio.lowlevel.checkpoint()
        server, tls = self._server, None
        headers = configured_headers(server.headers, self._headers)
        if server.url.lower().startswith("https:"):
            tls = await trio.to_thread.run_sync(tls_context, self._environ)
        stamps = ProtocolHeaders(self._note)
        inbox = Inbox(self._wire, stamps, self._note)
        async with open_pool(self._dialer, tls) as pool, trio.open_nursery() as tasks:
            tasks.start_soon(self._wire.pump)
            screen = GuardedTransport(
                server, headers, self._bearer, pool, inbox, self._message_bytes, self._end
            )
            await SdkRelay(server, inbox, stamps).run(screen, self._wire.read_fd)
            tasks.cancel_scope.cancel()

    def _end(self, verdict: str) -> None:
        self._verdict = self._verdict or verdict
        self._relaying.cancel()

    def _note(self, text: str) -> None:
        with suppress(OSError):  # A full pipe loses the note.
            os.write(self._notes, f"{text}\n".encode())


def _three_pipes() -> list[int]:
    ends: list[int] = []
    try:
        for _ in range(3):
            ends += os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    except OSError:
        _close_all(ends)
        raise
    return ends


def _close_all(ends: list[int]) -> None:
    while ends:
        os.close(ends.pop())


def _kind(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return type(error).__name__
