"""Tallies and statuses as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import get_args

from attrs import frozen
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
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


def expose(
    tallies: Mapping[tuple[str, str], ServerStats], children: Sequence[ChildStatus]
) -> bytes:
    return generate_latest(_MetricsSnapshot(tallies, children))


@frozen
class _MetricsSnapshot(Collector):
    tallies: Mapping[tuple[str, str], ServerStats]
    children: Sequence[ChildStatus]

    def collect(self) -> Iterator[Metric]:
        yield from _of_calls(self.tallies)
        yield from _of_children(self.children)


def _of_calls(tallies: Mapping[tuple[str, str], ServerStats]) -> list[Metric]:
    calls = CounterMetricFamily("plugsup_calls", "Tool calls.", labels=[*LABELS, "outcome"])
    latency = HistogramMetricFamily(
        "plugsup_call_duration_seconds", "The time that tool calls took.", labels=LABELS
    )
    refusals = CounterMetricFamily(
        "plugsup_refusals", "Calls and connections that were refused.", labels=[*LABELS, "kind"]
    )
    restarts = CounterMetricFamily("plugsup_restarts", "Restarts of children.", labels=LABELS)
    for key, tally in tallies.items():
        labels = _labels(*key)
        for outcome, count in {**USUAL_OUTCOMES, **tally.outcomes}.items():
            calls.add_metric([*labels, outcome], count)
        if any(tally.buckets):
            buckets = list(zip(BOUNDS, accumulate(tally.buckets), strict=True))
            latency.add_metric(labels, buckets, tally.total_ms / 1000)
        refusals.add_metric([*labels, "call"], tally.outcomes["refused"])
        refusals.add_metric([*labels, "connection"], tally.refused_connections)
        restarts.add_metric(labels, tally.restarts)
    return [calls, latency, refusals, restarts]


def _of_children(children: Sequence[ChildStatus]) -> list[Metric]:
    """By server: a scope names a session or a folder, and there is no end to those."""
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
    """A plugin names its servers. Two long names must not become one series."""
    shown = printable(server, 80)
    return [plugin, shown if shown == server else f"{shown}#{name_digest(ascii(server))[:8]}"]
