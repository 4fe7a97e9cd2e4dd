import subprocess
import sys

import pytest

from bench.ledger import CONTROL, Ledger
from tests.support.workbench import PROJECT


def answer(id, text=None, **more):
    return {"id": id, "result": {"content": [{"type": "text", "text": text or str(id)}], **more}}


def crash(plugin, cause="it ended"):
    return answer(1, f"Plugin {plugin}, server echo: {cause}", isError=True)


@pytest.mark.parametrize(
    ("plugin", "replies", "effects", "fault"),
    [
        ("victim", [answer(1)], [1], None),
        ("victim", [crash("victim")], [], None),
        ("victim", [], [1], "lost replies"),
        ("victim", [answer(1), answer(1)], [1], "doubled replies"),
        ("victim", [answer(1, "2")], [1], "wrong replies"),
        ("victim", [{"id": 1, "error": {}}], [], "wrong replies"),
        ("victim", [answer(1)], [1, 1], "effects that ran twice"),
        ("victim", [answer(1)], [], "successes with no effect"),
        ("victim", [crash("victim", "timed out")], [], "calls left waiting"),
        (CONTROL, [crash(CONTROL)], [], "errors in the control plugin"),
    ],
)
def test_the_ledger_names_each_fault(plugin, replies, effects, fault):
    ledger = Ledger()
    ledger.open(plugin)
    for reply in replies:
        ledger.settle(reply)
    ledger.close(effects)
    assert +ledger.faults == ({fault: 1} if fault else {})


def test_a_short_soak_passes(tier):
    command = [sys.executable, "-m", "bench.soak", "--duration", "2", "--sandbox", tier]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    assert (done.returncode, "Passed" in done.stdout) == (0, True), done.stdout + done.stderr
