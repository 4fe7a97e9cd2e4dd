"""One end of a JSON-RPC conversation, in which either side may ask."""

import math
from typing import Protocol

import trio
from msgspec import Raw, Struct

from supervisor.ipc import messages
from supervisor.ipc.backpressure import OVER_BUDGET, Valve
from supervisor.ipc.framing import DroppedLine, Framer
from supervisor.ipc.messages import (
    Error,
    Id,
    InvalidMessage,
    Message,
    Notification,
    Reply,
    Request,
)
from supervisor.ipc.wire import Wire, read_some
from supervisor.ipc.workers import RequestWorkers

# A flood of tiny lines yields to other tasks this often.
LINES_PER_TURN = 32


class PeerLimits(Struct, frozen=True):
    message_bytes: int
    nesting: int
    in_flight: int


class NoReply(Struct, frozen=True):
    """No usable reply will come. `reached` is false only if the other end never saw the request."""

    reason: str
    reached: bool
    closed: bool = False
    timed_out: bool = False


class Deadline(Struct):
    """When a request is given up, on trio's clock. Its owner may move it later meanwhile.

    A cancel scope for each request would do the same, for a tenth of the cost of a call.
    """

    at: float


class PeerHandler(Protocol):
    async def on_request(self, request: Request) -> object:
        """Return an `Error`, or anything that encodes as the result."""

    def on_notification(self, notification: Notification) -> None: ...

    def on_invalid_message(self, noise: InvalidMessage) -> None:
        """Hear of a line that is no message and that nobody waits for."""

    def on_abandon(self, id: Id) -> None:
        """Hear that a request of ours was cancelled or timed out. A late reply will be dropped."""


class _AwaitedReply(Struct):
    task: trio.lowlevel.Task
    # Where the request begins in the stream.
    offset: int
    deadline: Deadline
    outcome: Raw | Error | NoReply | None = None


_NEVER = Deadline(math.inf)


class Peer:
    """Every request that comes in gets one reply unless cancelled; every one sent, one outcome.

    Reading pauses while `intake` is shut, which is how a slow consumer holds back a producer.
    """

    def __init__(self, wire: Wire, handler: PeerHandler, caps: PeerLimits, intake: Valve) -> None:
        self.replies_received = 0
        self._wire = wire
        self._handler = handler
        self._intake = intake
        self._framer = Framer(caps.message_bytes, caps.nesting, wire.budget)
        self._last_id = 0
        self._waiting: dict[Id, _AwaitedReply] = {}
        self._serving = RequestWorkers(handler.on_request, self.reply, caps.in_flight, wire.budget)
        self._closed: NoReply | None = None
        self._alarm = trio.CancelScope()
        self._alarm_at = math.inf

    async def read(self, handlers: trio.Nursery) -> None:
        """Read to the end of the stream. Each request is served by a task in `handlers`."""
        while chunk := await read_some(self._wire.read_fd):
            handled = 0
            for line in self._framer.feed(chunk):
                handled = await self._receive_line(line, handlers, handled + 1)
        await self._receive_line(self._framer.finish(), handlers, 0)
        self._serving.finish()

    async def enforce_deadlines(self) -> None:
        """Run beside `read`, if requests are given deadlines."""
        while True:
            with self._alarm:
                await trio.sleep_forever()
            now = trio.current_time()
            for id in [id for id, each in self._waiting.items() if each.deadline.at <= now]:
                self._resolve(id, NoReply("it timed out", reached=True, timed_out=True))
                self._handler.on_abandon(id)
            ahead = (waiting.deadline.at for waiting in self._waiting.values())
            self._alarm_at = min(ahead, default=math.inf)
            self._alarm = trio.CancelScope(deadline=self._alarm_at)

    def recheck_deadlines(self) -> None:
        """After a deadline was moved earlier."""
        self._alarm.cancel()

    async def request(
        self, method: str, params: object, deadline: Deadline = _NEVER
    ) -> Raw | Error | NoReply:
        wire = self._wire
        if wire.send_valve.is_shut:
            with trio.move_on_at(deadline.at):
                await wire.send_valve.wait()
            if wire.send_valve.is_shut:
                return NoReply("it does not read its input", reached=False, timed_out=True)
        if self._closed:
            return self._closed
        id = self._last_id = self._last_id + 1
        line = messages.encode_request(id, method, params)
        if not wire.budget.allows(len(line)):
            return NoReply(OVER_BUDGET, reached=False)
        waiting = self._waiting[id] = _AwaitedReply(
            trio.lowlevel.current_task(), wire.accepted, deadline
        )
        wire.send(line)
        del line
        if deadline.at < self._alarm_at:
            self._alarm.deadline = self._alarm_at = deadline.at

        def abort(_: object) -> trio.lowlevel.Abort:
            del self._waiting[id]
            return trio.lowlevel.Abort.SUCCEEDED

        try:
            await trio.lowlevel.wait_task_rescheduled(abort)
        except trio.Cancelled:
            self._handler.on_abandon(id)
            raise
        assert waiting.outcome is not None
        return waiting.outcome

    def notify(self, method: str, params: object, *, droppable: bool = False) -> None:
        """Send a notification. A `droppable` one is not added to a full queue."""
        if not (droppable and self._wire.send_valve.is_shut):
            self._wire.send(messages.encode_notification(method, params))

    def reply(self, id: Id | None, outcome: object) -> None:
        self._wire.send(messages.encode_reply(id, outcome))

    def cancel(self, id: Id) -> None:
        """Stop serving a request of the other end. It gets no reply."""
        self._serving.cancel(id)

    def close(self, reason: str) -> None:
        """Give up on every request that waits, and release the buffers."""
        self._closed = NoReply(reason, reached=False, closed=True)
        consumed = self._wire.consumed() if self._waiting else 0
        self._wire.abandon()
        self._framer.finish()
        for id, waiting in list(self._waiting.items()):
            self._resolve(id, NoReply(reason, reached=waiting.offset < consumed, closed=True))

    async def _receive_line(
        self, line: bytes | DroppedLine, handlers: trio.Nursery, handled: int
    ) -> int:
        for message in messages.decode(line):
            if self._intake.is_shut:
                await self._intake.wait()
            self._receive(message, handlers)
            handled += 1
            if handled >= LINES_PER_TURN:
                handled = 0
                await trio.lowlevel.checkpoint()
        return handled

    def _receive(self, message: Message, handlers: trio.Nursery) -> None:
        if isinstance(message, Reply):
            self.replies_received += 1
            self._resolve(message.id, message.outcome)
        elif isinstance(message, Notification):
            self._handler.on_notification(message)
        elif isinstance(message, Request):
            # An end that asks without reading the answers gets none: they would pile up.
            if not self._wire.send_valve.is_shut:
                self._serving.admit(message, handlers)
        elif message.id in self._waiting and not message.is_request:
            self.replies_received += 1
            self._resolve(
                message.id, NoReply(f"its reply was refused: {message.error.message}", True)
            )
        else:
            self._handler.on_invalid_message(message)

    def _resolve(self, id: Id, outcome: Raw | Error | NoReply) -> None:
        if waiting := self._waiting.pop(id, None):
            waiting.outcome = outcome
            trio.lowlevel.reschedule(waiting.task)
