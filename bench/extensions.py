"""What an extension adds to a call, when its filter matches and when it doesn't."""

import statistics
from contextlib import ExitStack

from bench import ours
from bench.calls import in_turns, latencies, medians
from bench.clients import WrongReplyError
from bench.rig import Ready, Stage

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
    """Two processes that are alike differ by as much as the target, so all start several times."""
    runs = [_once(rounds) for _ in range(starts)]
    shares = [run["unmatched"] / run["none"] - 1 for run in runs]
    hops = [(run["interceptor"] - run["none"]) / (run["none"] - run["direct"]) for run in runs]
    times = medians({f"{name}_ms": [run[name] for run in runs] for name in runs[0]})
    return times | {"unmatched": statistics.median(shares), "hops": statistics.median(hops)}


def _once(rounds: int) -> dict[str, float]:
    with ExitStack() as stack:
        ways = {"direct": ours.direct(stack.enter_context(Stage()), 1)}
        ways["none"] = ours.serve(stack.enter_context(Stage()), 1)
        for name, pattern in FILTERS.items():
            ways[name] = _watched(stack.enter_context(Stage()), pattern)
        in_turns(ways, 1, lambda way: latencies(way, 200))
        times = in_turns(ways, rounds, lambda way: latencies(way, 50))
        counts = [
            ways[name].client.ask("tools/call", {"name": "watcher__count"}) for name in FILTERS
        ]
    if [each["content"][0]["text"] for each in counts] != ["0", str(200 + rounds * 50)]:
        raise WrongReplyError(f"the extensions were not asked as they should be: {counts}")
    return medians(times)


def _watched(stage: Stage, pattern: str) -> Ready:
    ours.write_plugins(stage, 1)
    program = {"command": "python3", "args": ["-c", WATCHER, pattern]}
    declared = {"dev.plugsup": {"extensions": {"main": program}}}
    ours.write_plugin(stage, "watcher", ENTRY, extensions=declared)
    return ours.serve(stage, 1)
