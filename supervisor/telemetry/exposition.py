"""Write the servers' statistics and the children's states as Prometheus metrics."""

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from typing import get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from supervisor.durable import name_digest
from supervisor.kernel import ChildStatus
from supervisor.kernel.model.restart import State
from supervisor.telemetry.stats import BUCKETS_MS, ServerStats
from supervisor.text import printable

LABELS = ("plugin", "server")
BOUNDS = (*(str(ms / 1000) for ms in BUCKETS_MS), "+Inf")
# Present from the start, since `rate` misses the first step of a series.
USUAL_OUTCOMES = {"ok": 0, "error": 0}


def expose(servers: Mapping[tuple[str, str], ServerStats], children: list[ChildStatus]) -> bytes:
    class MetricsSnapshot(Collector):
        """The form in which prometheus_client takes metrics."""

        def collect(self) -> list[Metric]:
            return [*_call_metrics(servers), *_child_metrics(children)]

    return generate_latest(MetricsSnapshot())


def _call_metrics(servers: Mapping[tuple[str, str], ServerStats]) -> list[Metric]:
    calls = CounterMetricFamily("plugsup_calls", "Tool calls.", labels=[*LABELS, "outcome"])
    latency = HistogramMetricFamily(
        "plugsup_call_duration_seconds", "The time that tool calls took.", labels=LABELS
    )
    refusals = CounterMetricFamily(
        "plugsup_refusals", "Calls and connections that were refused.", labels=[*LABELS, "kind"]
    )
    restarts = CounterMetricFamily("plugsup_restarts", "Restarts of children.", labels=LABELS)
    for key, stats in servers.items():
        labels = _labels(*key)
        for outcome, count in {**USUAL_OUTCOMES, **stats.outcomes}.items():
            calls.add_metric([*labels, outcome], count)
        if any(stats.buckets):
            buckets = list(zip(BOUNDS, accumulate(stats.buckets), strict=True))
            latency.add_metric(labels, buckets, stats.total_ms / 1000)
        refusals.add_metric([*labels, "call"], stats.outcomes["refused"])
        refusals.add_metric([*labels, "connection"], stats.refused_connections)
        restarts.add_metric(labels, stats.restarts)
    return [calls, latency, refusals, restarts]


def _child_metrics(children: list[ChildStatus]) -> list[Metric]:
    """Summed by server, since a scope names a session or a folder and those are unbounded."""
    states = GaugeMetricFamily("plugsup_children", "Children by state.", labels=[*LABELS, "state"])
    memory = GaugeMetricFamily("plugsup_memory_bytes", "What children use.", labels=LABELS)
    counts = Counter((child.plugin, child.name, child.state) for child in children)
    sizes: Counter[tuple[str, str]] = Counter()
    for child in children:
        sizes[child.plugin, child.name] += child.rss or 0
    for key, size in sizes.items():
        labels = _labels(*key)
        memory.add_metric(labels, size)
        for state in get_args(State):
            states.add_metric([*labels, state], counts[(*key, state)])
    return [states, memory]


def _labels(plugin: str, server: str) -> list[str]:
    """A server's labels. A name that had to be cut gets a hash, lest two become one series."""
    shown = printable(server, 80)
    return [plugin, shown if shown == server else f"{shown}#{name_digest(ascii(server))[:8]}"]
