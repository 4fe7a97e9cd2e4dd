"""Time calls. The ways take turns, so that a drift of the machine's speed hits them alike."""

import statistics
import time
from collections.abc import Callable

from bench.clients import WrongReplyError
from bench.rig import Ready

IN_FLIGHT = 32
SMALL = {"text": "hello", "times": 1}
# With quotes, brackets and line ends, as real results have: plain letters are cheaper to relay.
LARGE = {
    "text": 'One line of a file, with "quotes", [brackets] and an ending ...\n',
    "times": 2**14,
}


def latencies(way: Ready, count: int, arguments: dict = SMALL) -> list[float]:
    """In ms. The calls go to each of its tools in turn."""
    times, expected = [], arguments["text"] * arguments["times"]
    for number in range(count):
        params = {"name": way.tools[number % len(way.tools)], "arguments": arguments}
        began = time.perf_counter()
        result = way.client.ask("tools/call", params)
        times.append((time.perf_counter() - began) * 1e3)
        _check(result, expected)
    return times


def rate(way: Ready, seconds: float) -> float:
    """Calls a second, with `IN_FLIGHT` of them kept in flight."""
    params, done = {"name": way.tools[0], "arguments": SMALL}, 0
    began = time.perf_counter()
    for _ in range(IN_FLIGHT):
        way.client.send("tools/call", params)
    while time.perf_counter() - began < seconds:
        _check(way.client.receive(), SMALL["text"])
        way.client.send("tools/call", params)
        done += 1
    for _ in range(IN_FLIGHT):
        _check(way.client.receive(), SMALL["text"])
    return (done + IN_FLIGHT) / (time.perf_counter() - began)


def in_turns(ways: dict, rounds: int, take: Callable[[Ready], list[float]]) -> dict[str, list]:
    samples = {name: [] for name in ways}
    for _ in range(rounds):
        for name, way in ways.items():
            samples[name] += take(way)
    return samples


def medians(samples: dict[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(each) for name, each in samples.items()}


def measure_calls(ways: dict[str, Ready], rounds: int) -> dict[str, dict[str, float]]:
    # Node compiles a function only once it has run many times.
    in_turns(ways, 1, lambda way: [*latencies(way, 200), rate(way, 0.5)])
    small = in_turns(ways, rounds, lambda way: latencies(way, 50))
    return {
        "p50_ms": medians(small),
        "p99_ms": {name: statistics.quantiles(each, n=100)[98] for name, each in small.items()},
        "calls_a_second": medians(in_turns(ways, rounds // 8 + 1, lambda way: [rate(way, 0.4)])),
        "large_ms": medians(in_turns(ways, rounds // 2, lambda way: latencies(way, 2, LARGE))),
    }


def _check(result: dict, expected: str) -> None:
    if result["content"][0]["text"] != expected:
        raise WrongReplyError(str(result)[:200])
