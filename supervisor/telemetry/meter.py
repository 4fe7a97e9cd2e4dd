"""Count calls and refusals from the kernel's audit records.

They are counted by server and not by tool, since a plugin could invent tool names without end.
"""

import time
from collections import defaultdict
from typing import Any

import trio
from attrs import asdict
from msgspec import Struct

from supervisor.kernel import ChildStatus, Kernel
from supervisor.telemetry.stats import ServerStats

# The decisions that end a call, with its outcome. After any other, the call goes on or is repeated.
OUTCOMES = {
    "unknown": "unknown",
    "unavailable": "unavailable",
    **dict.fromkeys(("denied", "withheld", "declined", "nobody-to-ask"), "refused"),
    **dict.fromkeys(("secret-refused", "refused-by-hook"), "refused"),
}
# Linux counts in hundredths, so readers who ask in quick succession share one figure.
CPU_SECONDS = 0.9


class _CpuReading(Struct, frozen=True):
    """The CPU seconds that a process had `used` by the time `at`, and its share of a core."""

    at: float
    used: float
    percent: float


class Meter:
    """Keeps each server's statistics from now on. Use it only on the kernel's event loop."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._stats: defaultdict[tuple[str, str], ServerStats] = defaultdict(ServerStats)
        self._restarts: dict[tuple[str, str, str], int] = {}
        self._cpu: dict[int, _CpuReading] = {}
        self._scraping = trio.Lock()
        kernel.observe_audit(self._count)

    def rows(self) -> list[dict[str, Any]]:
        """Each child's status, with its own `cpu` and the figures of its server."""
        now, children = time.monotonic(), self._kernel.status()
        self._cpu = {
            child.pid: self._read_cpu(child.pid, child.cpu_seconds, now)
            for child in children
            if child.pid and child.cpu_seconds is not None
        }
        servers = dict.fromkeys((child.plugin, child.name) for child in children)
        figures = {key: self._stats[key].figures(now) for key in servers}
        # A call that ended before it had a server, as a denied one does, counts for the first.
        for plugin, name in dict(reversed(servers)).items():
            if name and (serverless := self._stats.get((plugin, ""))):
                extra, first = serverless.figures(now), figures[plugin, name]
                for key in ("calls", "errors", "refusals"):
                    first[key] = (first[key] or 0) + (extra[key] or 0)
        return [
            {
                **asdict(child, recurse=False),
                "cpu": cpu.percent if (cpu := self._cpu.get(child.pid or 0)) else None,
                **figures[child.plugin, child.name],
            }
            for child in children
        ]

    async def prometheus(self) -> bytes:
        """The metrics in Prometheus's text format 0.0.4, written in a thread as that is slow."""
        from supervisor.telemetry.exposition import expose

        async with self._scraping:
            children = self._kernel.status()
            self._count_restarts(children)
            snapshots = {key: stats.snapshot() for key, stats in self._stats.items()}
            return await trio.to_thread.run_sync(expose, snapshots, children)

    def _count(self, record: dict[str, Any]) -> None:
        event, key = record["event"], (record["plugin"], record.get("server") or "")
        if event == "call":
            self._stats[key].add_call(time.monotonic(), record["outcome"], record["ms"])
        elif event == "connection_refused":
            self._stats[key].refused_connections += 1
        elif event == "decision" and (outcome := OUTCOMES.get(record["decision"])):
            self._stats[key].outcomes[outcome] += 1

    def _count_restarts(self, children: list[ChildStatus]) -> None:
        """Add each child's new restarts to its server's count, which outlasts the child."""
        before = self._restarts
        self._restarts = {(c.plugin, c.name, c.scope): c.restarts for c in children}
        for (plugin, name, scope), restarts in self._restarts.items():
            seen = before.get((plugin, name, scope), 0)
            self._stats[plugin, name].restarts += restarts - seen if restarts >= seen else restarts

    def _read_cpu(self, pid: int, used: float, now: float) -> _CpuReading:
        if (last := self._cpu.get(pid)) and now - last.at < CPU_SECONDS:
            return last
        seconds = now - last.at if last else max(_process_age(pid), CPU_SECONDS)
        spent = max(0.0, used - (last.used if last else 0))
        return _CpuReading(now, used, round(100 * spent / seconds, 1))


def _process_age(pid: int) -> float:
    import psutil

    try:
        return time.time() - psutil.Process(pid).create_time()
    except psutil.Error:
        return 0
