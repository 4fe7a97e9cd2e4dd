"""The queue of messages for one HTTP response. Adding never waits, so the queue is bounded."""

from collections import deque

import trio
from msgspec import Raw, Struct

from supervisor.ipc import INTERNAL_ERROR, OVER_BUDGET, BufferBudget, Error, Id, NoReply
from supervisor.ipc.messages import encode_notification, encode_reply


class OutboxFrame(Struct, frozen=True):
    """One JSON-RPC message, on one line."""

    line: bytes
    is_reply: bool = False
    error_code: int | None = None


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
        # What may be dropped leaves room for what may not.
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

    def reply(self, id: Id, outcome: object) -> None:
        line = encode_reply(id, outcome)
        if not self._budget.allows(len(line)):
            outcome = Error(INTERNAL_ERROR, f"The result was dropped: {OVER_BUDGET}")
            line = encode_reply(id, outcome)
        code = outcome.code if isinstance(outcome, Error) else None
        self._add(OutboxFrame(line, is_reply=True, error_code=code))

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
