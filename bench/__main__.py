"""`make bench`: plugsup, a direct connection and other gateways, side by side in one run."""

import argparse
import json
import os
import platform
import shutil
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from bench import ours
from bench.calls import latencies, measure_calls
from bench.clients import WrongReplyError
from bench.extensions import measure_extensions
from bench.fleet import Starter, measure_crash, measure_scale, measure_starts
from bench.peers import PEERS, SRT
from bench.report import chart, tables
from bench.rig import Stage
from bench.targets import judge

DOCS = Path(__file__).parents[1] / "docs"
# Some peers listen on every interface, so the run has a network of its own, with only loopback.
ISOLATED = "bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("--out", type=Path, default=DOCS, help="for bench.svg and bench.json")
    parser.add_argument("--quick", action="store_true", help="few samples, to try the harness")
    parser.add_argument("--absent", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.absent is None:
        if not shutil.which("bwrap"):
            sys.exit("bench: install bubblewrap, which keeps the peers off the network")
        absent = {peer.name: why for peer in PEERS if (why := peer.install())}
        again = sys.executable, "-m", "bench", *sys.argv[1:], "--absent", json.dumps(absent)
        os.execvp("bwrap", [*ISOLATED, *again])
    try:
        figures = measure(options.absent, options.quick)
    except (WrongReplyError, OSError) as fault:
        sys.exit(f"bench: that step failed, so there are no figures: {fault}")
    verdicts = judge(figures)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "bench.json").write_text(json.dumps(figures, indent=1) + "\n")
    (options.out / "bench.svg").write_text(chart(figures))
    print(f"\n{tables(figures, verdicts)}\n\nThe chart is {options.out / 'bench.svg'}.")
    return int(any(each.outcome != "met" for each in verdicts))


def measure(absent: dict[str, str], is_quick: bool) -> dict:
    began = time.monotonic()

    def step(what: str) -> None:
        print(f"{time.monotonic() - began:4.0f} s  {what}", file=sys.stderr)

    rounds, starts = (2, 1) if is_quick else (40, 5)
    peers = {peer.name: peer.start for peer in PEERS if peer.name not in absent}
    with ExitStack() as stack:
        step("calls")
        ways = {name: start(stack.enter_context(Stage()), 1) for name, start in ours.WAYS.items()}
        for name, start in list(peers.items()):
            try:
                latencies(way := start(stack.enter_context(Stage()), 1), 1)
                ways[name] = way
            except (WrongReplyError, OSError) as fault:
                absent[name] = str(fault)
                del peers[name]
        ways.pop(SRT.name, None)
        figures = measure_calls(ways, rounds)
    step("starts and memory")
    fronts: dict[str, Starter] = {"plugsup serve": ours.serve, "plugsup connect": ours.connect}
    figures |= measure_starts({"direct": ours.direct, **fronts, **peers}, starts)
    del figures["own_mib"]["direct"], figures["all_mib"]["direct"]
    step("crashes")
    figures["crash"] = measure_crash(3 * starts)
    step("200 children")
    figures["scale"] = measure_scale(rounds, 4 * starts)
    step("extensions")
    figures["extensions"] = measure_extensions(2 * starts - 1, rounds)
    step("done")
    versions = {peer.name: peer.version for peer in PEERS}
    machine = f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}"
    return {"machine": machine, "peers": versions, "absent": absent, **figures}


if __name__ == "__main__":
    sys.exit(main())
