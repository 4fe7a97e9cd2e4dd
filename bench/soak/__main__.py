"""Run a real daemon under load and under faults, and check that nothing else is lost."""

import argparse
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import trio

from bench.soak.breaks import BREAKS
from bench.soak.plugins import Scratch
from bench.soak.report import conclude, show
from bench.soak.run import Soak


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--duration", type=float, default=60, help="in seconds")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sandbox", default="auto", choices=("auto", "namespace", "landlock"))
    parser.add_argument("--break", dest="broken", choices=BREAKS, help="a kernel that must fail")
    parser.add_argument("--report", type=Path, help="default: a new file in the temp folder")
    options = parser.parse_args()
    broken = BREAKS.get(options.broken)
    sandbox = broken.sandbox if broken and broken.sandbox else options.sandbox

    folder = Path(tempfile.mkdtemp(prefix="soak-")).resolve()
    soak = Soak(Scratch(folder), options.duration, options.seed, sandbox, options.broken)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        trio.run(soak.run)
    except* KeyboardInterrupt:
        soak.findings.add("not-exercised", "the run was interrupted")
    report = conclude(soak)
    path = options.report or folder.with_suffix(".json")
    path.write_text(json.dumps(report, indent=1) + "\n")
    show(report)
    print(f"\nThe report is {path}")
    if broken:
        verdict = "caught" if broken.rule in report["findings"] else "NOT caught"
        print(f"The break {options.broken} was {verdict} by its rule, {broken.rule}.")
    if report["passed"]:
        shutil.rmtree(folder)
        print(f"Passed, in the {' and '.join(report['sandbox'])} tier.")
        return 0
    again = f"--duration {options.duration:g} --seed {options.seed} --sandbox {sandbox}"
    again += f" --break {options.broken}" if broken else ""
    print(f"The daemon's log and the plugins' records are in {folder}")
    print(f"FAILED. For the same schedule: {parser.prog} {again}")
    return 1


if __name__ == "__main__":
    sys.exit(main())
