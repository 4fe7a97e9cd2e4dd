"""The audit log: what it records, its rotation, and several writers at once."""

import json
import subprocess
import sys
import time
from contextlib import closing
from datetime import datetime

import pytest
import trio

from supervisor import Caller, open_kernel
from supervisor.store import AuditLog, read_audit
from tests.support.workbench import run, until, write

WRITER = """
import sys
from supervisor.store import AuditLog
audit = AuditLog(sys.argv[1], 20_000, 100)
for n in range(500):
    audit("call", sys.argv[2], n=n)
"""


async def test_a_childs_life_is_on_record_and_its_arguments_are_not(bench):
    bench.plugin()
    bench.configure("[restart]\nmax_crashes = 1", p={"env": {"LEVEL": "private words"}})
    async with open_kernel() as kernel:
        await run(kernel, "text = 'private words'", caller=Caller("ada", "r1"))
        pid = kernel.status()[0].pid
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run, kernel, "time.sleep(60)")
            await until(lambda: len(bench.received("tools/call")) == 2)
            nursery.cancel_scope.cancel()
        await run(kernel, "os._exit(3)")
        await run(kernel)
        await run(kernel, tool="\x1b\x9b")
    content = (file := bench.state / "audit.jsonl").read_bytes()
    assert (content.isascii(), b"\x1b" in content, b"private" in content) == (True, False, False)
    assert file.stat().st_mode & 0o777 == 0o600
    launch, call, *rest = map(json.loads, content.splitlines())
    assert datetime.fromisoformat(launch["time"]).utcoffset().seconds == 0
    assert (launch["version"], launch["pid"], launch["grants"]["env"]) == (1, pid, ["LEVEL"])
    assert [call[key] for key in ("tool", "client", "run", "outcome")] == [
        "p__run",
        "ada",
        "r1",
        "ok",
    ]
    assert [
        (r["event"], r.get("outcome") or r.get("status") or r.get("decision")) for r in rest
    ] == [
        ("call", "cancelled"),
        ("exit", 3),
        ("ejection", None),
        ("call", "error"),
        ("decision", "unavailable"),
        ("decision", "unknown"),
    ]
    shown = bench.manage("audit", "p", "--refused").stdout
    said = " p: call of p__run: not made, since its server is unavailable (client embedded)\n"
    assert shown[19:] == said
    assert json.loads(bench.manage("audit", "--json", "--last", "1").stdout) == rest[-1]


def test_it_reads_as_sentences_in_local_time_and_can_begin_at_a_time(bench, monkeypatch):
    records = [
        {"event": "grant", "root": "/p", "grants": [["read", "~/a"], ["hosts", "x.test"]]},
        {"event": "launch", "server": "s", "pid": 7, "grants": {"read": ["~/a"], "write": []}},
        {"event": "connection_refused", "host": "y.test", "port": 80, "reason": "no", "grant": "g"},
        {"event": "connection_refused", "host": None, "reason": "more were refused"},
        {"event": "{of a later release}", "some_fact": "\x1b[2J"},
    ]
    lines = [
        json.dumps({"time": f"2020-01-0{day}T23:30:00Z", "plugin": "p", **record})
        for day, record in enumerate(records, 1)
    ]
    write(bench.state / "audit.jsonl", "\n".join(lines))
    with closing(AuditLog(str(bench.state), 100_000, 2)) as audit:
        for _ in range(60):
            audit("call", "p", tool="p__run", outcome="ok", ms=1.5)

    def shown(*arguments):
        return bench.manage("audit", *arguments).stdout.splitlines()

    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "EAST-2")
            time.tzset()
            everything, later = shown("--since", "2020-01-01"), shown("--since", "2020-01-06 01:00")
    finally:
        time.tzset()
    assert everything[:6] == [
        "2020-01-02 01:30:00 p: granted read ~/a, hosts x.test",
        "2020-01-03 01:30:00 p/s: started (pid 7; grants read ~/a)",
        "2020-01-04 01:30:00 p: refused a connection to y.test:80: no",
        "    To allow it: g",
        "2020-01-05 01:30:00 p: connection_refused (reason more were refused)",
        r"2020-01-06 01:30:00 p: {of a later release} (some fact \x1b[2J)",
    ]
    assert later == everything[5:]
    assert later[-1].endswith(" p: call of p__run: ok in 1.5 ms")
    options = [(), ("--since", "2h"), ("--since", "yesterday", "--json"), ("--since", "0s")]
    assert [len(shown(*each)) for each in options] == [50, 60, 60, 0]
    assert len(shown("--since", "1d", "--last", 3)) == 3
    for bad in ("soon", "99999999999d", "25:00", ""):
        refused = bench.manage("audit", "--since", bad)
        assert (refused.returncode, "such as 30m" in refused.stderr) == (2, True)


@pytest.mark.parametrize("text", ["plain", "\x9b\u202e é", "\udcff"])
def test_any_text_is_kept_as_ascii(tmp_path, text):
    (audit := AuditLog(str(tmp_path), 1000, 3))("grant", "p", root=text)
    audit.close()
    [record] = read_audit(str(tmp_path))
    assert (record["root"], record["time"][-1]) == (text, "Z")
    assert (tmp_path / "audit.jsonl").read_bytes().isascii()


def test_the_log_is_rotated_and_bounded(tmp_path):
    audit = AuditLog(str(tmp_path), 1000, 3)
    for n in range(100):
        audit("call", "p", n=n)
    audit.close()
    files = {path.name: path.stat().st_size for path in tmp_path.glob("audit.jsonl*")}
    assert sorted(files) == ["audit.jsonl", "audit.jsonl.1", "audit.jsonl.2"]
    assert max(files.values()) <= 1000
    kept = [record["n"] for record in read_audit(str(tmp_path))]
    assert (kept, len(kept) > 20) == (list(range(100 - len(kept), 100)), True)


def test_several_processes_lose_and_tear_no_record(tmp_path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, name]) for name in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    records = [(record["plugin"], record["n"]) for record in read_audit(str(tmp_path))]
    assert sorted(records) == [(name, n) for name in "abc" for n in range(500)]


def test_a_record_that_was_cut_short_costs_no_other(tmp_path):
    write(tmp_path / "audit.jsonl", '{"version":1,"ti')
    (audit := AuditLog(str(tmp_path), 1000, 3))("call", "p")
    audit.close()
    assert [record["event"] for record in read_audit(str(tmp_path))] == ["call"]


async def test_a_log_that_cannot_be_written_is_reported_once_and_stops_no_call(bench):
    (bench.state / "audit.jsonl").mkdir(parents=True)
    async with open_kernel(bench.plugin()) as kernel:
        with kernel.watch() as events:
            assert [(await run(kernel)).text for _ in range(2)] == ["run", "run"]
        assert ["losing records" in e.message async for e in events if e.kind == "notice"] == [True]
