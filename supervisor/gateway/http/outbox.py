"""The queue of messages for one HTTP response, and the writing of that response to a POST.

Adding never waits, so the queue is bounded. A quick reply alone is sent as JSON, and anything else
as a stream.
"""

from collections import deque
from collections.abc import Mapping

import trio
from mcp.server.streamable_http import check_accept_headers
from msgspec import Raw, Struct

from supervisor.gateway.http.exchange import HttpExchange, HttpRefusalError
from supervisor.ipc import INTERNAL_ERROR, OVER_BUDGET, BufferBudget, Error, Id, NoReply
from supervisor.ipc.messages import encode_notification, encode_reply

# Silence for longer would make a proxy close the stream.
PING_SECONDS = 15.0
# A reply that comes sooner is not worth a task that watches for the client's leaving.
UNWATCHED_SECONDS = 0.02

_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}


class OutboxFrame(Struct, frozen=True):
    """One JSON-RPC message, on one line. `status` is for a reply that is sent alone, as JSON."""

    line: bytes
    is_reply: bool = False
    status: int = 200


class Outbox:
    """A bounded queue of frames, and the `ClientChannel` of a modern request.

    The writer calls `peek`, sends the frame, and then calls `pop`, so that a frame counts against
    the budget until it is sent. When the client is too far behind for a message that must arrive,
    `on_overflow` is cancelled.
    """

    def __init__(self, budget: BufferBudget, backlog_bytes: int) -> None:
        self.on_overflow = trio.CancelScope()
        self._budget = budget
        self._backlog_bytes = backlog_bytes
        self._frames: deque[OutboxFrame] = deque()
        self.held = 0
        self._is_closed = False
        self._reader = trio.lowlevel.ParkingLot()

    def notify(self, method: str, params: object, *, droppable: bool = False) -> None:
        """Queue a notification. A `droppable` one leaves room for those that must arrive."""
        if droppable and self.held > self._backlog_bytes // 2:
            return
        if not self.offer(encode_notification(method, params)) and not droppable:
            self.on_overflow.cancel()

    async def request(self, method: str, params: object) -> Raw | Error | NoReply:
        return NoReply("a stateless client takes no requests", reached=False)

    def offer(self, line: bytes) -> bool:
        """Queue a line if there is room, and return whether there was."""
        fits = self.held <= self._backlog_bytes and self._budget.allows(len(line), self.held)
        return fits and self._add(OutboxFrame(line))

    def reply(self, id: Id, outcome: object, statuses: Mapping[int, int]) -> None:
        """Queue a reply. `statuses` gives the HTTP status for an error's code."""
        line = encode_reply(id, outcome)
        if not self._budget.allows(len(line)):
            outcome = Error(INTERNAL_ERROR, f"The result was dropped: {OVER_BUDGET}")
            line = encode_reply(id, outcome)
        status = statuses.get(outcome.code, 200) if isinstance(outcome, Error) else 200
        self._add(OutboxFrame(line, is_reply=True, status=status))

    async def peek(self) -> OutboxFrame:
        while not self._frames:
            await self._reader.park()
        return self._frames[0]

    def pop(self) -> None:
        if self._frames:  # Closing has emptied it otherwise.
            self._charge(-len(self._frames.popleft().line))

    def close(self) -> None:
        self._is_closed = True
        self._frames.clear()
        self._charge(-self.held)

    def _add(self, frame: OutboxFrame) -> bool:
        if not self._is_closed:
            self._frames.append(frame)
            self._charge(len(frame.line))
            self._reader.unpark_all()
        return not self._is_closed

    def _charge(self, count: int) -> None:
        self.held += count
        self._budget.charge(count)


def check_accept(exchange: HttpExchange, id: Id) -> None:
    if not all(check_accept_headers(exchange.request)):
        raise HttpRefusalError(406, "Accept application/json and text/event-stream", id)


async def send_response(exchange: HttpExchange, outbox: Outbox, stream_after: float) -> None:
    """Write until the reply is out or the client has gone.

    A stream begins if another message comes before the reply, or after `stream_after` seconds.
    """
    frame = await _peek_within(outbox, UNWATCHED_SECONDS)
    if frame and frame.is_reply:
        await exchange.respond(frame.status, frame.line)
        return
    async with trio.open_nursery() as nursery:

        async def cancel_when_gone() -> None:
            await exchange.wait_until_gone()
            nursery.cancel_scope.cancel()

        nursery.start_soon(cancel_when_gone)
        frame = await _peek_within(outbox, stream_after - UNWATCHED_SECONDS)
        if frame and frame.is_reply:
            await exchange.respond(frame.status, frame.line)
        else:
            await _stream(exchange, outbox, frame)
        nursery.cancel_scope.cancel()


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
