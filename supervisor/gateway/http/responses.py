"""Write a POST's response from its outbox: JSON for a quick reply alone, or else a stream."""

from collections.abc import Mapping

import trio
from mcp.server.streamable_http import check_accept_headers

from supervisor.gateway.http.exchange import HttpExchange, HttpRefusalError
from supervisor.gateway.http.outbox import Outbox, OutboxFrame
from supervisor.ipc import Id

# Silence for longer would make a proxy close the stream.
PING_SECONDS = 15.0
# A reply that comes sooner is not worth a task that watches for the client's leaving.
UNWATCHED_SECONDS = 0.02

_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}


def check_accept(exchange: HttpExchange, id: Id) -> None:
    if not all(check_accept_headers(exchange.request)):
        raise HttpRefusalError(406, "Accept application/json and text/event-stream", id)


async def send_response(
    exchange: HttpExchange, outbox: Outbox, statuses: Mapping[int, int], stream_after: float
) -> None:
    """Write until the reply is out or the client has gone.

    A stream begins if another message comes before the reply, or after `stream_after` seconds.
    `statuses` gives the HTTP status of a JSON response by its error's code.
    """
    frame = await _peek_within(outbox, UNWATCHED_SECONDS)
    if frame and frame.is_reply:
        await _respond(exchange, frame, statuses)
        return
    async with trio.open_nursery() as nursery:

        async def cancel_when_gone() -> None:
            await exchange.wait_until_gone()
            nursery.cancel_scope.cancel()

        nursery.start_soon(cancel_when_gone)
        frame = await _peek_within(outbox, stream_after - UNWATCHED_SECONDS)
        if frame and frame.is_reply:
            await _respond(exchange, frame, statuses)
        else:
            await _stream(exchange, outbox, frame)
        nursery.cancel_scope.cancel()


async def _respond(exchange: HttpExchange, reply: OutboxFrame, statuses: Mapping[int, int]) -> None:
    await exchange.respond(statuses.get(reply.error_code or 0, 200), reply.line)


async def _stream(exchange: HttpExchange, outbox: Outbox, frame: OutboxFrame | None) -> None:
    await exchange.begin(200, _STREAM_HEADERS)
    while not (frame and frame.is_reply):
        await exchange.write(_event(frame) if frame else b": ping\n\n", more=True)
        if frame:
            outbox.pop()
        frame = await _peek_within(outbox, PING_SECONDS)
    await exchange.write(_event(frame))


async def _peek_within(outbox: Outbox, seconds: float) -> OutboxFrame | None:
    with trio.move_on_after(seconds):
        return await outbox.peek()
    return None


def _event(frame: OutboxFrame) -> bytes:
    return b"event: message\ndata: %s\n" % frame.line
