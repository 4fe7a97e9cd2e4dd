import json
from pathlib import Path

from bench.report import chart
from bench.targets import judge

DOCS = Path(__file__).parents[2] / "docs"


def figures():
    return json.loads((DOCS / "bench.json").read_text())


def outcomes(found, measure):
    return [each.outcome for each in judge(found) if each.measure == measure]


def test_the_chart_is_that_of_the_recorded_run():
    assert (DOCS / "bench.svg").read_text() == chart(figures())


def test_a_target_is_met_or_missed_and_not_judged_without_its_peer():
    found = figures()
    times = found["p50_ms"] = dict.fromkeys(found["p50_ms"], 20) | {"direct": 1}
    assert outcomes(found, "p50, serve") == ["MISSED", "MISSED"]
    times["plugsup serve"] = 6
    assert outcomes(found, "p50, serve") == ["met", "met"]
    del times["mcp-hub"]
    assert outcomes(found, "p50, serve") == ["met", "not judged"]
