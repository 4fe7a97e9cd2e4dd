"""Count the kernel's audit records, by server. A plugin chooses its tool names, so not by tool."""

import time
from collections import defaultdict
from typing import Any, NamedTuple

import trio
from attrs import asdict

from supervisor.kernel import ChildStatus, Kernel
from supervisor.telemetry.stats import ServerStats

# The outcome of a call that a decision ended. After any other it goes on, or is repeated.
OUTCOMES = {
    "unknown": "unknown",
    "unavailable": "unavailable",
    **dict.fromkeys(("denied", "withheld", "declined", "nobody-to-ask"), "refused"),
    **dict.fromkeys(("secret-refused", "refused-by-hook"), "refused"),
}
# Linux counts in hundredths, so readers who ask in quick succession share one figure.
CPU_SECONDS = 0.9


class _CpuReading(NamedTuple):
    at: float
    used: float
    percent: float


class Meter:
    """Counts from now on. Use it on the kernel's event loop."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._tallies: defaultdict[tuple[str, str], ServerStats] = defaultdict(ServerStats)
        self._restarts: dict[tuple[str, str, str], int] = {}
        self._paces: dict[int, _CpuReading] = {}
        self._scraping = trio.Lock()
        kernel.observe_audit(self._count)

    def rows(self) -> list[dict[str, Any]]:
        """Each child's status, with its own `cpu` and the figures of its server."""
        now, children = time.monotonic(), self._kernel.status()
        self._paces = {
            child.pid: self._pace(child.pid, child.cpu_seconds, now)
            for child in children
            if child.pid and child.cpu_seconds is not None
        }
        servers = dict.fromkeys((child.plugin, child.name) for child in children)
        figures = {key: self._tallies[key].figures(now) for key in servers}
        # What ended before it had a server, as a denied call does, is shown on the first.
        for plugin, name in dict(reversed(servers)).items():
            if name and (rest := self._tallies.get((plugin, ""))):
                more, first = rest.figures(now), figures[plugin, name]
                for key in ("calls", "errors", "refusals"):
                    first[key] = (first[key] or 0) + (more[key] or 0)
        return [
            {
                **asdict(child, recurse=False),
                "cpu": pace.percent if (pace := self._paces.get(child.pid or 0)) else None,
                **figures[child.plugin, child.name],
            }
            for child in children
        ]

    async def prometheus(self) -> bytes:
        """In the text format, version 0.0.4. A thread writes it, which can take long."""
        from supervisor.telemetry.exposition import expose

        async with self._scraping:
            children = self._kernel.status()
            self._count_restarts(children)
            tallies = {key: tally.counts() for key, tally in self._tallies.items()}
            return await trio.to_thread.run_sync(expose, tallies, children)

    def _count(self, record: dict[str, Any]) -> None:
        event, key = record["event"], (record["plugin"], record.get("server") or "")
        if event == "call":
            self._tallies[key].add_call(time.monotonic(), record["outcome"], record["ms"])
        elif event == "connection_refused":
            self._tallies[key].refused_connections += 1
        elif event == "decision" and (outcome := OUTCOMES.get(record["decision"])):
            self._tallies[key].outcomes[outcome] += 1

    def _count_restarts(self, children: list[ChildStatus]) -> None:
        """A counter must not fall when a session's child goes away."""
        before = self._restarts
        self._restarts = {(each.plugin, each.name, each.scope): each.restarts for each in children}
        for key, restarts in self._restarts.items():
            seen = before.get(key, 0)
            self._tallies[key[:2]].restarts += restarts - seen if restarts >= seen else restarts

    def _pace(self, pid: int, used: float, now: float) -> _CpuReading:
        if (last := self._paces.get(pid)) and now - last.at < CPU_SECONDS:
            return last
        seconds = now - last.at if last else max(_age(pid), CPU_SECONDS)
        spent = max(0.0, used - (last.used if last else 0))
        return _CpuReading(now, used, round(100 * spent / seconds, 1))


def _age(pid: int) -> float:
    import psutil

    try:
        return time.time() - psutil.Process(pid).create_time()
    except psutil.Error:
        return 0
