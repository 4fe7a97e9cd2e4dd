"""Count how often something happens in the current second."""

import trio


class RateCounter:
    """A counter that starts again each second, for limiting floods."""

    def __init__(self) -> None:
        self._second = 0
        self._count = 0

    def count(self) -> int:
        """Note one more, and return how many that makes."""
        if (second := int(trio.current_time())) != self._second:
            self._second, self._count = second, 0
        self._count += 1
        return self._count
