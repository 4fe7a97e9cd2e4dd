"""Hand the kernel's messages to one of the SDK's transports."""

from contextlib import AbstractAsyncContextManager
from typing import Any

import httpx2
import mcp_types
import trio
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import ClientMessageMetadata, SessionMessage

from supervisor.bundle import RemoteServer
from supervisor.ipc import INVALID_PARAMS, METHOD_NOT_FOUND, Error, messages, parse, read_some
from supervisor.remote.errand import ERRAND, Errand
from supervisor.remote.headers import Stamps, modern_version
from supervisor.remote.inbox import LISTEN, Inbox

# Seconds before a subscription that has lapsed is asked for again.
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0


class Relay:
    def __init__(self, server: RemoteServer, inbox: Inbox, stamps: Stamps) -> None:
        self._server = server
        self._inbox = inbox
        self._stamps = stamps
        self._subscription = b""
        # From then on a version in `_meta` is only something that a caller passed along.
        self._is_legacy = False

    async def run(self, screen: httpx2.AsyncBaseTransport, lines: int) -> None:
        """Relay what the descriptor `lines` gives, until it or the transport ends."""
        async with self._open(screen) as (incoming, self._outgoing), trio.open_nursery() as tasks:
            tasks.start_soon(self._read, lines, tasks.cancel_scope)
            tasks.start_soon(self._stay_subscribed)
            async for item in incoming:
                # The SDK is done with this request. As a rule the inbox has answered it already.
                if isinstance(item, SessionMessage):
                    id = getattr(item.message, "id", None)
                    await self._inbox.fail(id, "its response ended without a reply")
            tasks.cancel_scope.cancel()

    def _open(self, screen: httpx2.AsyncBaseTransport) -> AbstractAsyncContextManager[Any]:
        client = httpx2.AsyncClient(transport=screen, trust_env=False, timeout=None)
        # Normalised, because the SDK compares its text with that of the endpoint.
        url = str(httpx2.URL(self._server.url))
        if self._server.type == "sse":
            return sse_client(url, httpx_client_factory=lambda *_, **__: client)
        return streamable_http_client(url, http_client=client)

    async def _read(self, lines: int, relaying: trio.CancelScope) -> None:
        line = bytearray()
        while chunk := await read_some(lines):
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                whole, line = bytes(line + end), bytearray()
                await self._send(whole)
            line += rest
        relaying.cancel()

    async def _send(self, line: bytes) -> None:
        fields = parse(line, dict[str, Any])
        if isinstance(fields, Error):  # Valid JSON can hold a number that Python can't.
            for request in messages.decode(line):
                if isinstance(request, messages.Request):
                    self._inbox.expect(Errand(request.id))
                    await self._inbox.answer(request.id, Error(INVALID_PARAMS, fields.message))
            return
        method, params = fields.get("method", ""), fields.get("params") or {}
        self._is_legacy |= method == "notifications/initialized"
        version = None if self._is_legacy else modern_version(params)
        errand = Errand(fields.get("id") if method else None, method, version is not None)
        self._inbox.expect(errand)
        if method == "server/discover" and self._server.type == "sse":
            # This transport has no modern era, and its oldest servers die of the question.
            await self._inbox.answer(fields["id"], Error(METHOD_NOT_FOUND, "it is a legacy server"))
            return
        if method == "notifications/cancelled":
            self._inbox.abandon(params["requestId"])
        elif method == LISTEN:
            self._subscription = line
        stamps = self._stamps
        headers = stamps.modern(version, method, params) if version else stamps.legacy()
        message = mcp_types.jsonrpc_message_adapter.validate_python(fields, by_name=False)
        ERRAND.set(errand)
        await self._outgoing.send(SessionMessage(message, ClientMessageMetadata(headers=headers)))

    async def _stay_subscribed(self) -> None:
        """Proxies cut idle streams, and the kernel subscribes only once."""
        inbox, pause, seen = self._inbox, FIRST_PAUSE, 0
        while True:
            await inbox.lapsed.wait()
            inbox.lapsed = trio.Event()
            pause = min(2 * pause, LONGEST_PAUSE) if inbox.subscriptions == seen else FIRST_PAUSE
            seen = inbox.subscriptions
            await trio.sleep(pause)
            await self._send(self._subscription)
