"""The SDK's HTTP transport for one legacy session, used without showing it any real message.

The SDK checks the headers of the standing stream, of notifications, of answers and of the DELETE
that ends the session, and writes their responses. It is fed a dummy in place of each message: its
models would rewrite numbers, and cost many times a message's size. Requests bypass it, since it
would double the cost of each.
"""

import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
import trio
from mcp.server.streamable_http import StreamableHTTPServerTransport
from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCNotification
from starlette.types import Message

from supervisor.gateway.http.exchange import HttpExchange
from supervisor.gateway.http.outbox import Outbox, OutboxFrame
from supervisor.ipc.messages import encode_notification


class _VerbatimMessage(JSONRPCNotification):
    """A message that the SDK writes out as exactly the text in its parameters."""

    def model_dump_json(self, **_: Any) -> str:
        """Take the text out, because the transport keeps its last message as long as it lives."""
        return str((self.params or {}).pop("text"))


class SessionTransport:
    """Wraps the SDK's transport. `id` is the session's Mcp-Session-Id."""

    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        self._sdk = StreamableHTTPServerTransport(self.id)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Start when `serve` may be called, and return when the client has deleted the session."""
        async with self._sdk.connect() as (dummies, self._outgoing):
            task_status.started()
            with suppress(anyio.ClosedResourceError):
                async for _ in dummies:
                    pass

    async def serve(
        self, exchange: HttpExchange, on_accepted: Callable[[], None], stream: Outbox | None = None
    ) -> None:
        """Have the SDK serve an exchange. If it accepts, the response carries `stream`."""
        unread = [{"type": "http.request", "body": encode_notification("note", {})}]
        written = trio.lowlevel.ParkingLot()
        # No stream can be resumed, and the SDK would send no response to a client that asks.
        headers = [(k, v) for k, v in exchange.request.headers.raw if k != b"last-event-id"]

        async def receive() -> Message:
            return unread.pop() if unread else await exchange.receive()

        async def send(message: Message) -> None:
            is_accepted = message.get("status") in (200, 202)
            if is_accepted:
                on_accepted()
            await exchange.send(message)
            if is_accepted and stream:
                nursery.start_soon(pump, stream)
            if message.get("body", b"").startswith(b"event"):
                written.unpark_all()

        async def pump(outbox: Outbox) -> None:
            """Send one at a time: filling the SDK's queue would stop the other streams."""
            while True:
                async with trio.open_nursery() as both:
                    both.start_soon(self._put, await outbox.peek())
                    await written.park()
                outbox.pop()

        async with trio.open_nursery() as nursery:
            scope = {**exchange.request.scope, "headers": headers}
            await self._sdk.handle_request(scope, receive, send)
            nursery.cancel_scope.cancel()

    async def _put(self, frame: OutboxFrame) -> None:
        text = frame.line.rstrip().decode()
        message = _VerbatimMessage(jsonrpc="2.0", method="", params={"text": text})
        with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            await self._outgoing.send(SessionMessage(message))
