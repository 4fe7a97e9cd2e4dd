"""Back-pressure: a budget that refuses large messages, and a valve that delays producers."""

import trio

# A message this small is always allowed, so that peers who hoard the budget cannot starve others.
SMALL_MESSAGE_BYTES = 64 * 1024
OVER_BUDGET = "too many bytes are buffered (limits.buffered_bytes)"


class BufferBudget:
    """A limit on the bytes that peers may hold in half-read, unanswered or unsent messages.

    A budget may be a share `of` a larger one. Bytes then count against both.
    """

    def __init__(self, limit: int, of: "BufferBudget | None" = None) -> None:
        self.limit = limit
        self.used = 0
        self._parent = of

    def allows(self, more: int, held: int = 0) -> bool:
        """Whether a message of which `held` bytes are counted already may grow by `more`."""
        if held + more <= SMALL_MESSAGE_BYTES:
            return True
        fits = self.used + more <= self.limit
        return fits and (not self._parent or self._parent.allows(more, held))

    def charge(self, count: int) -> None:
        """Count bytes as used. A negative count gives bytes back."""
        self.used += count
        if self._parent:
            self._parent.charge(count)


class Valve:
    """A barrier that a consumer shuts while it is behind, and at which its producers then wait."""

    def __init__(self) -> None:
        self.is_shut = False
        self.times_shut = 0
        self._waiting = trio.lowlevel.ParkingLot()

    def shut(self) -> None:
        self.is_shut = True
        self.times_shut += 1

    def open(self) -> None:
        self.is_shut = False
        self._waiting.unpark_all()

    async def wait(self) -> None:
        """Return once the valve is open."""
        while self.is_shut:
            await self._waiting.park()
