"""`make bench`: what an extension adds to a call, when its filter matches and when it doesn't."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from bench.calls import CONFIG, interleaved
from bench.rig import ECHO_SERVER, SCHEMAS, Client, make_plugin

MOST_UNMATCHED = 0.05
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
ENTRY = '[plugins.watcher]\npath = "watcher"\npowers = ["calls", "rewrite", "context"]'


def gateway(scratch: Path, pattern: str | None) -> Client:
    make_plugin(scratch / "bench")
    (config := scratch / "bench.toml").write_text(CONFIG + ENTRY * bool(pattern))
    program = {"command": "python3", "args": ["-c", WATCHER, pattern]}
    manifest = {"$schema": f"{SCHEMAS}/plugin.schema.json", "name": "watcher"}
    manifest["extensions"] = {"dev.plugsup": {"extensions": {"main": program}}}
    (scratch / "watcher").mkdir()
    (scratch / "watcher/plugin.json").write_text(json.dumps(manifest))
    return Client.of_gateway(["--config", config], scratch)


def measure(rounds: int) -> list[float]:
    """The p50 of each way, in ms."""
    with tempfile.TemporaryDirectory() as folder:
        ways = [(Client([sys.executable, ECHO_SERVER], Path(folder)), "echo")]
        for name, pattern in {"none": None, "unmatched": "git__*", "matched": "bench__*"}.items():
            ways.append((gateway(Path(folder, name), pattern), "bench__echo"))
        interleaved(ways, "warm up", 1, 200)
        times = interleaved(ways, "hello", rounds, 50)
        counts = [each.ask("tools/call", {"name": "watcher__count"}) for each, _ in ways[2:]]
        for client, _ in ways:
            client.close()
    if [each["content"][0]["text"] for each in counts] != ["0", str(200 + rounds * 50)]:
        sys.exit(f"the extensions were not asked as they should be: {counts}")
    return [statistics.median(each) * 1e3 for each in times]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="of 50 calls each way")
    # Two processes that are alike differ by a few percent, which is the size of the target.
    parser.add_argument("--starts", type=int, default=7, help="of all the processes")
    options = parser.parse_args()
    runs = [measure(options.rounds) for _ in range(options.starts)]
    names = "direct", "through plugsup", "with a filter that does not match", "with an interceptor"
    print(f"\np50 of a call in ms, the median of {options.starts} starts")
    for name, times in zip(names, zip(*runs, strict=True), strict=True):
        print(f"{name:36}{statistics.median(times):9.3f}")
    unmatched = statistics.median(run[2] / run[1] - 1 for run in runs)
    hops = statistics.median((run[3] - run[1]) / (run[1] - run[0]) for run in runs)
    verdicts = {True: "Met", False: "MISSED"}
    print(
        f"\nAn unmatched filter adds {unmatched:.1%}. Target: under {MOST_UNMATCHED:.0%}.", end=""
    )
    print(f" {verdicts[unmatched < MOST_UNMATCHED]}.")
    print(f"An interceptor adds {hops:.2f} gateway hops. Target: at most 1. {verdicts[hops <= 1]}.")
    return int(unmatched >= MOST_UNMATCHED or hops > 1)


if __name__ == "__main__":
    sys.exit(main())
