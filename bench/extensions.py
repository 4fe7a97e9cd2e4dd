"""Measure what an extension adds to a call, when its filter matches and when it doesn't."""

import statistics
from contextlib import ExitStack

from bench import fronts
from bench.calls import in_turns, latencies, medians
from bench.clients import WrongReplyError
from bench.testbed import Route, Testbed

WATCHER = """
import sys
from plugsup import Extension

ext = Extension()
asked = 0


@ext.on("tool_interceptor", tools=[sys.argv[1]])
def look(run, event):
    global asked
    asked += 1


@ext.tool("How often it was asked.")
def count(run):
    return str(asked)


ext.serve()
"""
ENTRY = '[plugins.watcher]\npath = "plugins/watcher"\npowers = ["calls", "rewrite", "context"]'
FILTERS = {"unmatched": "git__*", "interceptor": "s0__*"}


def measure_extensions(starts: int, rounds: int) -> dict[str, float]:
    """Start each route several times, since two equal processes differ by as much as the target."""
    runs = [_measure_once(rounds) for _ in range(starts)]
    shares = [run["unmatched"] / run["none"] - 1 for run in runs]
    hops = [(run["interceptor"] - run["none"]) / (run["none"] - run["direct"]) for run in runs]
    times = medians({f"{name}_ms": [run[name] for run in runs] for name in runs[0]})
    return times | {"unmatched": statistics.median(shares), "hops": statistics.median(hops)}


def _measure_once(rounds: int) -> dict[str, float]:
    with ExitStack() as stack:
        routes = {"direct": fronts.direct(stack.enter_context(Testbed()), 1)}
        routes["none"] = fronts.serve(stack.enter_context(Testbed()), 1)
        for name, pattern in FILTERS.items():
            routes[name] = _serve_with_extension(stack.enter_context(Testbed()), pattern)
        in_turns(routes, 1, lambda route: latencies(route, 200))
        times = in_turns(routes, rounds, lambda route: latencies(route, 50))
        counts = [
            routes[name].client.ask("tools/call", {"name": "watcher__count"}) for name in FILTERS
        ]
    if [reply["content"][0]["text"] for reply in counts] != ["0", str(200 + rounds * 50)]:
        raise WrongReplyError(f"the extensions were not asked as they should be: {counts}")
    return medians(times)


def _serve_with_extension(testbed: Testbed, pattern: str) -> Route:
    fronts.write_plugins(testbed, 1)
    program = {"command": "python3", "args": ["-c", WATCHER, pattern]}
    declared = {"dev.plugsup": {"extensions": {"main": program}}}
    fronts.write_plugin(testbed, "watcher", ENTRY, extensions=declared)
    return fronts.serve(testbed, 1)
