"""The audit log: what it records, its rotation, and several writers at once."""

import json
import subprocess
import sys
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
    assert (
        shown.split(" ", 1)[1]
        == 'decision p tool="p__run" client="embedded" decision="unavailable"\n'
    )
    assert json.loads(bench.manage("audit", "--json", "--last", "1").stdout) == rest[-1]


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
