"""The statistics of one server's calls, in a fixed amount of memory. No I/O."""

import copy
from bisect import bisect_left
from collections import Counter, deque

BUCKETS_MS = (0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1e3, 2.5e3, 5e3, 1e4, 3e4, 6e4, 3e5)
RECENT_SECONDS = 10.0
LATEST_CALLS = 256


class ServerStats:
    """Counts since the start, a histogram of durations, and the times of the latest calls.

    The last of the `buckets` is for calls that are slower than any bound.
    """

    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.refused_connections = 0
        self.restarts = 0
        self.buckets = [0] * (len(BUCKETS_MS) + 1)
        self.total_ms = 0.0
        self._latest: deque[tuple[float, float]] = deque(maxlen=LATEST_CALLS)

    def add_call(self, now: float, outcome: str, ms: float) -> None:
        self.outcomes[outcome] += 1
        self.buckets[bisect_left(BUCKETS_MS, ms)] += 1
        self.total_ms += ms
        self._latest.append((now, ms))

    def snapshot(self) -> "ServerStats":
        """A copy whose counts and histogram later calls leave alone."""
        snapshot = copy.copy(self)
        snapshot.outcomes, snapshot.buckets = self.outcomes.copy(), self.buckets.copy()
        return snapshot

    def figures(self, now: float) -> dict[str, float | None]:
        """The figures that `plugsup top` shows."""
        recent = sorted(ms for at, ms in self._latest if at > now - RECENT_SECONDS)
        seconds = RECENT_SECONDS
        if len(recent) == LATEST_CALLS:  # Under load, the kept calls span less than the window.
            oldest_at, _ = self._latest[0]
            seconds = now - oldest_at
        return {
            "calls": self.outcomes.total(),
            "errors": self.outcomes["error"] + self.outcomes["unavailable"],
            "calls_per_second": round(len(recent) / max(seconds, 1e-3), 1),
            "p50_ms": recent[(len(recent) - 1) // 2] if recent else None,
            "refusals": self.outcomes["refused"] + self.refused_connections,
        }
