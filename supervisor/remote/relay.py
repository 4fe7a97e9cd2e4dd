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
from supervisor.ipc import INVALID_PARAMS, METHOD_NOT_FOUND, Error, Id, messages, parse, read_some
from supervisor.remote.headers import ProtocolHeaders, modern_version
from supervisor.remote.inbox import Inbox
from supervisor.remote.outgoing import CURRENT_OUTGOING, OutgoingMessage
from supervisor.remote.subscriptions import LISTEN, MAX_SUBSCRIPTIONS, RemoteSubscription


class SdkRelay:
    def __init__(self, server: RemoteServer, inbox: Inbox, stamps: ProtocolHeaders) -> None:
        self._server = server
        self._inbox = inbox
        self._stamps = stamps
        # From then on a version in `_meta` is only something that a caller passed along.
        self._is_legacy = False

    async def run(self, screen: httpx2.AsyncBaseTransport, lines: int) -> None:
        """Relay what the descriptor `lines` gives, until it or the transport ends."""
        async with self._open(screen) as (incoming, self._outgoing), trio.open_nursery() as tasks:
            self._tasks = tasks
            tasks.start_soon(self._read, lines, tasks.cancel_scope)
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
            await self._refuse(line, fields.message)
            return
        try:
            message = mcp_types.jsonrpc_message_adapter.validate_python(fields, by_name=False)
        except ValueError:  # A client's reply may be anything.
            await self._refuse(line, "it is not valid MCP")
            return
        method, params = fields.get("method", ""), fields.get("params") or {}
        self._is_legacy |= method == "notifications/initialized"
        version = None if self._is_legacy else modern_version(params)
        errand = OutgoingMessage(fields.get("id") if method else None, method, version is not None)
        self._inbox.expect(errand)
        if method == "server/discover" and self._server.type == "sse":
            # This transport has no modern era, and its oldest servers die of the question.
            await self._inbox.answer(fields["id"], Error(METHOD_NOT_FOUND, "it is a legacy server"))
            return
        if method == "notifications/cancelled":
            self._inbox.abandon(params["requestId"])
        elif method == LISTEN and not await self._subscribe(fields["id"], params, line):
            return
        stamps = self._stamps
        headers = stamps.modern(version, method, params) if version else stamps.legacy()
        CURRENT_OUTGOING.set(errand)
        await self._outgoing.send(SessionMessage(message, ClientMessageMetadata(headers=headers)))

    async def _subscribe(self, id: Id, params: dict[str, Any], line: bytes) -> bool:
        """Whether the request may leave."""
        subscriptions = self._inbox.subscriptions
        if id not in subscriptions:
            if len(subscriptions) >= MAX_SUBSCRIPTIONS:
                await self._inbox.fail(id, f"it has {MAX_SUBSCRIPTIONS} subscriptions already")
                return False
            subscriptions[id] = RemoteSubscription(id, params.get("notifications") or {})
            self._tasks.start_soon(subscriptions[id].renew, lambda: self._send(line))
        return True

    async def _refuse(self, line: bytes, why: str) -> None:
        """Whoever waits for this message gets an error, and the link goes on."""
        error = Error(INVALID_PARAMS, why)
        for message in messages.decode(line):
            if isinstance(message, messages.Request):
                self._inbox.expect(OutgoingMessage(message.id))
                await self._inbox.answer(message.id, error)
            elif isinstance(message, messages.Reply) and message.outcome != error:
                await self._send(messages.encode_reply(message.id, error))
