"""The connections, each run by hypercorn's trio worker.

Its own accept loop is not used. That takes any number of connections, lets an exception in one
end them all, and cannot be cancelled while a client does not read.
"""

import logging
import math
import os
import resource
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import Event, RawData
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from starlette.types import ASGIApp

from supervisor.gateway.http.exchange import ON_AUTHENTICATED, PIECE_BYTES, STALL_SECONDS

MAX_CONNECTIONS = 4096
# Longer than load balancers keep an idle connection, so that they are the ones to close it.
KEEP_ALIVE_SECONDS = 75


async def listen(host: str, port: int) -> trio.SocketListener:
    try:
        found = await trio.socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # IPv4 first, for `localhost`.
        family, *_, address = min(found, key=lambda each: each[0])
        bound = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as fault:
        cause = (getattr(fault, "strerror", None) or "it is no host name").partition(" (while")[0]
        raise OSError(f"cannot listen on {host}:{port}: {cause}. Give --http another") from None
    return trio.SocketListener(trio.socket.from_stdlib_socket(bound))


class _IdleDeadline:
    """In place of hypercorn's timer task, which is costly and keeps a closed connection waiting."""

    def __init__(self, life: trio.CancelScope) -> None:
        self._life = life

    async def restart(self, *_: object) -> None:
        self._life.deadline = trio.current_time() + KEEP_ALIVE_SECONDS

    async def stop(self) -> None:
        self._life.deadline = math.inf


class _HttpConnection(TCPServer):
    life: trio.CancelScope

    async def _read_data(self) -> None:
        """HTTP/1.1 only. Our limits count on one request at a time, and on TCP's back-pressure."""

        async def stay(_: object) -> None:
            pass

        cast(Any, self.protocol.protocol)._check_protocol = stay
        await super()._read_data()

    async def protocol_send(self, event: Event) -> None:
        if not isinstance(event, RawData):
            await super().protocol_send(event)
            return
        data = memoryview(event.data)
        # Nearly always the socket takes it all, and the lock and the timer would only cost time.
        if data and not self.send_lock.locked():
            with suppress(OSError):
                data = data[os.write(cast(Any, self.stream).socket.fileno(), data) :]
        if data:
            await self._send_slowly(data)
        await trio.lowlevel.checkpoint_if_cancelled()

    async def _send_slowly(self, data: memoryview) -> None:
        try:
            async with self.send_lock:
                while data:
                    with trio.fail_after(STALL_SECONDS):
                        await self.stream.send_all(data[:PIECE_BYTES])
                    data = data[PIECE_BYTES:]
        except (trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError):
            pass
        finally:
            if data:  # Nothing can follow half a message.
                self.life.cancel()


class HttpConnections:
    """At the cap, the oldest connection that has shown no token makes room for a new one."""

    def __init__(self, app: ASGIApp, notice: Callable[[str], None]) -> None:
        self._app = ASGIWrapper(cast(Any, app))
        self._notice = notice
        self._config = Config()
        self._config.errorlog = logging.Logger("hypercorn", logging.CRITICAL)
        self._config.include_server_header = False
        # Its `Connection: close` would follow the SDK's `keep-alive`, where clients miss it.
        self._config.keep_alive_max_requests = sys.maxsize
        self._context = WorkerContext(None)
        # Children need descriptors too.
        self._cap = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        self._open: set[trio.CancelScope] = set()
        self._strangers: dict[trio.CancelScope, None] = {}

    async def serve(self, listener: trio.SocketListener) -> NoReturn:
        await trio.serve_listeners(self._serve_one, [listener])

    async def _serve_one(self, stream: trio.SocketStream) -> None:
        if len(self._open) >= self._cap:
            if not self._strangers:
                return
            self._drop(next(iter(self._strangers)))
        life = trio.CancelScope()
        self._open.add(life)
        self._strangers[life] = None
        state: Any = {ON_AUTHENTICATED: lambda: self._strangers.pop(life, None)}
        connection = _HttpConnection(
            self._app, self._config, self._context, state, cast(Any, stream)
        )
        connection.life, connection.idle_task = life, cast(Any, _IdleDeadline(life))
        try:
            with life:
                await connection.run()
        except Exception as fault:  # It costs one connection, not the daemon.
            if life not in self._strangers:
                self._notice(f"an HTTP connection failed: {fault!r}")
        finally:
            self._drop(life)

    def _drop(self, life: trio.CancelScope) -> None:
        life.cancel()
        self._open.discard(life)
        self._strangers.pop(life, None)
