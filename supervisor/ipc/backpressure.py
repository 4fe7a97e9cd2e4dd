"""The two things that keep buffers bounded: a budget that refuses and a valve that delays."""

import trio

# Always allowed, so that peers who hoard the budget cannot starve ordinary messages.
SMALL_MESSAGE_BYTES = 64 * 1024
OVER_BUDGET = "too many bytes are buffered (limits.buffered_bytes)"


class BufferBudget:
    """The bytes that peers may hold in half-read, unanswered or unsent messages.

    One that is a share `of` another counts against both.
    """

    def __init__(self, limit: int, of: "BufferBudget | None" = None) -> None:
        self.limit = limit
        self.used = 0
        self._whole = of

    def allows(self, more: int, held: int = 0) -> bool:
        """Whether a message of which `held` bytes are counted already may grow by `more`."""
        return held + more <= SMALL_MESSAGE_BYTES or (
            self.used + more <= self.limit and (not self._whole or self._whole.allows(more, held))
        )

    def charge(self, count: int) -> None:
        """A negative count gives bytes back."""
        self.used += count
        if self._whole:
            self._whole.charge(count)


class Valve:
    """Shut while a consumer is behind. Its producers wait here."""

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
        while self.is_shut:
            await self._waiting.park()
