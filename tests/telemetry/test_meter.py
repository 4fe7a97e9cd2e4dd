"""The figures of `plugsup top`, and the Prometheus metrics."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from supervisor import open_kernel
from supervisor.telemetry import Meter, meter
from supervisor.telemetry.exposition import expose
from supervisor.telemetry.stats import RECENT_SECONDS, ServerStats
from tests.support.workbench import run, until

# The proxy refuses a name that is not granted before it resolves it.
KNOCK = """
import socket
proxy = socket.create_connection(("127.0.0.1", os.environ["http_proxy"].rpartition(":")[2]))
proxy.sendall(b"CONNECT refused.invalid:443 HTTP/1.1\\r\\nHost: refused.invalid\\r\\n\\r\\n")
text = proxy.recv(100)
"""
SPIN_IN_A_FORK = """
if not os.fork():
    while time.process_time() < 0.1: pass
    os._exit(0)
os.wait()
"""


def samples(exposition):
    families = text_string_to_metric_families(exposition.decode())
    return {
        (each.name.removeprefix("plugsup_"), *each.labels.values()): each.value
        for family in families
        for each in family.samples
    }


@pytest.mark.parametrize("tier", ["namespace"], indirect=True)
async def test_calls_refusals_and_restarts_are_counted(bench, tier, monkeypatch):
    monkeypatch.setattr(meter, "CPU_SECONDS", 0.2)
    bench.plugin(tools=["run", "delete"])
    bench.configure(p={"tools": {"deny": ["delete"]}})
    async with open_kernel() as kernel:
        counting = Meter(kernel)
        assert "403" in (await run(kernel, KNOCK)).text
        await run(kernel, "os._exit(1)")
        await run(kernel, SPIN_IN_A_FORK)
        assert await until(lambda: counting.rows()[0]["cpu"])
        for tool in ("p__delete", "invented", "invented_too"):
            await run(kernel, tool=tool)
        (row,), found = counting.rows(), samples(await counting.prometheus())
        assert samples(await counting.prometheus())["restarts_total", "p", "s"] == 1

    assert (row["state"], row["calls"], row["errors"], row["refusals"]) == ("running", 4, 1, 2)
    assert row["p50_ms"] > 0
    assert {
        ("calls_total", "ok", "p", "s"): 2,
        ("calls_total", "error", "p", "s"): 1,
        ("calls_total", "unknown", "", ""): 2,
        ("call_duration_seconds_bucket", "+Inf", "p", "s"): 3,
        ("refusals_total", "connection", "p", "s"): 1,
        ("children", "p", "s", "running"): 1,
    }.items() <= found.items()
    assert sum(count for key, count in found.items() if key[:2] == ("refusals_total", "call")) == 1
    assert found["memory_bytes", "p", "s"] > 1 << 20
    assert not any(word in str(found) for word in ("delete", "invented"))


def test_the_rate_is_right_beyond_the_calls_that_are_kept_and_then_fades():
    tally = ServerStats()
    for number in range(2000):
        tally.add_call(number / 1000, "ok", number % 3)
    busy, later = tally.figures(2), tally.figures(2 + RECENT_SECONDS)
    assert (busy["calls_per_second"], busy["p50_ms"]) == (1000, 1)
    assert (later["calls"], later["calls_per_second"], later["p50_ms"]) == (2000, 0, None)


def test_a_servers_name_stays_one_label_of_its_own():
    names = ['"} 1\nup{a="', "\ud800", "x" * 500, "x" * 501]
    found = samples(expose({("p", name): ServerStats() for name in names}, []))
    assert sum(key[0] == "restarts_total" for key in found) == len(names)
    assert {key[0] for key in found} == {"calls_total", "refusals_total", "restarts_total"}
