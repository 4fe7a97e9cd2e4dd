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
from supervisor.connect.lines import LineSplitter
from supervisor.connect.session import LISTEN
from supervisor.ipc import INVALID_PARAMS, METHOD_NOT_FOUND, Error, Id, messages, parse, read_some
from supervisor.remote.inbox import Inbox, RemoteSubscription
from supervisor.remote.outgoing import CURRENT_OUTGOING, OutgoingMessage

# Each subscription holds an HTTP connection of the pool, and calls need the rest.
MAX_SUBSCRIPTIONS = 64


class SdkRelay:
    """The outgoing half of a connection: it reads the kernel's lines, and has the SDK send them.

    After a legacy handshake, a version in `_meta` is only something that a caller passed on.
    """

    def __init__(self, server: RemoteServer, inbox: Inbox) -> None:
        self._server = server
        self._inbox = inbox
        self._is_legacy = False

    async def run(self, transport: httpx2.AsyncBaseTransport, read_fd: int) -> None:
        """Relay the lines of `read_fd`, until that or the SDK's transport ends."""
        async with self._open(transport) as (from_sdk, self._to_sdk), trio.open_nursery() as tasks:
            self._tasks = tasks
            tasks.start_soon(self._read_lines, read_fd)
            async for item in from_sdk:
                # The SDK is done with this request. As a rule the inbox has answered it already.
                if isinstance(item, SessionMessage):
                    id = getattr(item.message, "id", None)
                    await self._inbox.fail(id, "its response ended without a reply")
            tasks.cancel_scope.cancel()

    def _open(self, transport: httpx2.AsyncBaseTransport) -> AbstractAsyncContextManager[Any]:
        client = httpx2.AsyncClient(transport=transport, trust_env=False, timeout=None)
        # Normalised, because the SDK compares its text with that of the endpoint.
        url = str(httpx2.URL(self._server.url))
        if self._server.type == "sse":
            return sse_client(url, httpx_client_factory=lambda *_, **__: client)
        return streamable_http_client(url, http_client=client)

    async def _read_lines(self, read_fd: int) -> None:
        splitter = LineSplitter()
        while chunk := await read_some(read_fd):
            for line in splitter.feed(chunk):
                await self._send(bytes(line))
        self._tasks.cancel_scope.cancel()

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
        if method == "notifications/initialized":
            self._is_legacy = True
        meta = {} if self._is_legacy else params.get("_meta", {})
        version = meta.get(mcp_types.PROTOCOL_VERSION_META_KEY)
        request_id = fields.get("id") if method else None
        outgoing = OutgoingMessage(request_id, method, is_modern=version is not None)
        self._inbox.expect_reply(outgoing)
        if method == "server/discover" and self._server.type == "sse":
            # This transport has no modern era, and its oldest servers crash on the request.
            await self._inbox.answer(fields["id"], Error(METHOD_NOT_FOUND, "it is a legacy server"))
            return
        if method == "notifications/cancelled":
            self._inbox.abandon(params["requestId"])
        elif method == LISTEN and not await self._subscribe(fields["id"], params, line):
            return
        headers = self._inbox.headers.for_message(version, method, params)
        CURRENT_OUTGOING.set(outgoing)
        await self._to_sdk.send(SessionMessage(message, ClientMessageMetadata(headers=headers)))

    async def _subscribe(self, id: Id, params: dict[str, Any], line: bytes) -> bool:
        """Keep renewing a new subscription. Return False if it is one too many, and has failed."""
        subscriptions = self._inbox.subscriptions
        if id not in subscriptions:
            if len(subscriptions) >= MAX_SUBSCRIPTIONS:
                await self._inbox.fail(id, f"it has {MAX_SUBSCRIPTIONS} subscriptions already")
                return False
            subscriptions[id] = RemoteSubscription(id, params.get("notifications") or {})
            self._tasks.start_soon(subscriptions[id].keep_renewing, lambda: self._send(line))
        return True

    async def _refuse(self, line: bytes, reason: str) -> None:
        """Give an error to whoever waits for a message that cannot be sent."""
        error = Error(INVALID_PARAMS, reason)
        for message in messages.decode(line):
            if isinstance(message, messages.Request):
                self._inbox.expect_reply(OutgoingMessage(message.id))
                await self._inbox.answer(message.id, error)
            elif isinstance(message, messages.Reply) and message.outcome != error:
                await self._send(messages.encode_reply(message.id, error))
