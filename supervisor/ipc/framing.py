"""Cut a byte stream into lines, keeping none that passes a cap. No I/O."""

from collections.abc import Iterator

from msgspec import Struct

from supervisor.ipc.backpressure import OVER_BUDGET, BufferBudget
from supervisor.text import NestingMeter

EDGE_BYTES = 512


class DroppedLine(Struct, frozen=True):
    """A line that passed a cap. Its edges remain, because its id is in one of them."""

    reason: str
    head: bytes
    tail: bytes


class Framer:
    """Lines come out the same however the stream was cut into chunks."""

    def __init__(self, max_bytes: int, max_nesting: int, budget: BufferBudget) -> None:
        self._max_bytes = max_bytes
        self._max_nesting = max_nesting
        self._budget = budget
        self._partial = bytearray()
        self._nesting = NestingMeter()
        self._dropped: DroppedLine | None = None

    def feed(self, chunk: bytes) -> Iterator[bytes | DroppedLine]:
        # Looking for a byte is many times quicker than splitting at it.
        *ends, rest = chunk.split(b"\n") if b"\n" in chunk else (chunk,)
        for end in ends:
            if not (self._partial or self._dropped) and self._is_plainly_fine(end):
                yield end
            else:
                self._extend(end)
                yield self.finish()
        if rest:
            self._extend(rest)

    def finish(self) -> bytes | DroppedLine:
        """End the current line, and give its bytes back to the budget."""
        line = self._dropped or bytes(self._partial)
        self._release()
        self._nesting = NestingMeter()
        self._dropped = None
        return line

    def _is_plainly_fine(self, line: bytes) -> bool:
        return len(line) <= self._max_bytes and (
            line.count(b"{") + line.count(b"[") <= self._max_nesting
        )

    def _extend(self, piece: bytes) -> None:
        if dropped := self._dropped:
            self._dropped = DroppedLine(dropped.reason, *_edges(dropped.head, dropped.tail, piece))
        elif reason := self._offence(piece):
            head, tail = bytes(self._partial[:EDGE_BYTES]), bytes(self._partial[-EDGE_BYTES:])
            self._dropped = DroppedLine(reason, *_edges(head, tail, piece))
            self._release()
        else:
            self._partial += piece
            self._budget.charge(len(piece))

    def _offence(self, piece: bytes) -> str | None:
        held = len(self._partial)
        if held + len(piece) > self._max_bytes:
            return f"it is longer than {self._max_bytes} bytes (limits.message_bytes)"
        if self._nesting.feed(piece) > self._max_nesting:
            return f"it nests deeper than {self._max_nesting} levels (limits.nesting)"
        if not self._budget.allows(len(piece), held):
            return OVER_BUDGET
        return None

    def _release(self) -> None:
        self._budget.charge(-len(self._partial))
        self._partial.clear()


def _edges(head: bytes, tail: bytes, piece: bytes) -> tuple[bytes, bytes]:
    return head + piece[: EDGE_BYTES - len(head)], (tail + piece[-EDGE_BYTES:])[-EDGE_BYTES:]
