"""What one server has been asked, in a fixed amount of memory. Pure."""

from bisect import bisect_left
from collections import Counter, deque

BUCKETS_MS = (0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1e3, 2.5e3, 5e3, 1e4, 3e4, 6e4, 3e5)
RECENT_SECONDS = 10.0
LATEST_CALLS = 256


class ServerStats:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.refused_connections = 0
        self.restarts = 0
        # The last is for calls that are slower than any bound.
        self.buckets = [0] * (len(BUCKETS_MS) + 1)
        self.total_ms = 0.0
        self._latest: deque[tuple[float, float]] = deque(maxlen=LATEST_CALLS)

    def add_call(self, now: float, outcome: str, ms: float) -> None:
        self.outcomes[outcome] += 1
        self.buckets[bisect_left(BUCKETS_MS, ms)] += 1
        self.total_ms += ms
        self._latest.append((now, ms))

    def counts(self) -> "ServerStats":
        """A copy that later calls leave alone, without the latest calls."""
        copy = ServerStats()
        copy.outcomes, copy.buckets = self.outcomes.copy(), self.buckets.copy()
        copy.refused_connections, copy.restarts = self.refused_connections, self.restarts
        copy.total_ms = self.total_ms
        return copy

    def figures(self, now: float) -> dict[str, float | None]:
        lately = sorted([ms for at, ms in self._latest if at > now - RECENT_SECONDS])
        # Under load the calls that are kept span less than the whole window.
        seconds = now - self._latest[0][0] if len(lately) == LATEST_CALLS else RECENT_SECONDS
        return {
            "calls": self.outcomes.total(),
            "errors": self.outcomes["error"] + self.outcomes["unavailable"],
            "calls_per_second": round(len(lately) / max(seconds, 1e-3), 1),
            "p50_ms": lately[(len(lately) - 1) // 2] if lately else None,
            "refusals": self.outcomes["refused"] + self.refused_connections,
        }
