"""The commands that operate a daemon."""

import json
import os
import pty
import re
import select
import signal
import subprocess

import psutil

from supervisor.daemon.log import BACKLOG, HISTORY, LogBuffer
from supervisor.kernel import Event
from tests.support.client import TIMEOUT, text_of
from tests.support.workbench import eventually, puppet_server, write

SECRET = "dummy-secret-value"


def test_status_tells_the_truth_and_children_obey(bench, daemon):
    bench.plugin(servers={"a": puppet_server(), "b[/]": puppet_server()})
    bench.plugin("q")
    bench.configure(p={}, q={"memory": "64M"})
    client = daemon.start().connect()
    assert len(names := client.names()) == 3

    # A child that exits between calls must not go on being shown as healthy.
    leave = "threading.Timer(0.05, os._exit, [0]).start()"
    client.call(leave, "q__run")
    eventually(lambda: daemon.child("q")["last_exit"])
    assert client.text("text = starts", "q__run") == "2"
    row = daemon.child("q")
    assert (row["state"], row["restarts"], row["calls"]) == ("running", 1, 2)
    assert psutil.pid_exists(row["pid"])
    assert {"kind", "sandbox", "rss", "cpu", "p50_ms", "refusals"} < row.keys()

    client.call("hoard = b'x' * 100_000_000; time.sleep(30)", "q__run")
    shown = daemon.operate("status").stdout
    assert re.search(r"^q/s .* (soft|hard).* out of memory", shown, re.MULTILINE)
    assert "p/b[/] " in shown

    assert daemon.operate("eject", "p/a").stdout.split() == ["p/a", "ejected"]
    assert set(names) - set(client.names()) == {"p__a__run"}
    assert "p__a__run" not in daemon.json("describe")["tools"]
    assert daemon.operate("restore", "p").returncode == 0
    before = int(client.text("text = starts", "p__a__run"))
    assert daemon.operate("restart", "p/a").returncode == 0
    assert int(client.text("text = starts", "p__a__run")) == before + 1
    assert "p__a__run" in daemon.operate("describe").stdout
    for command in ("restart", "logs"):
        refused = daemon.operate(command, "nobody")
        assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)

    assert re.search(r"REFUSED\n(.*\n){3}$", daemon.operate("top").stdout)
    screen, terminal = pty.openpty()
    bench.env |= {"TERM": "xterm", "COLUMNS": "100", "LINES": "24"}
    top = bench.start(bench.command("top", "--socket", daemon.path), stdout=terminal)
    drawn = b""
    while drawn.count(b"p/b[/]") < 2:
        assert select.select([screen], [], [], TIMEOUT)[0]
        drawn += os.read(screen, 1 << 16)
    top.send_signal(signal.SIGINT)
    assert top.wait(TIMEOUT) == 0
    os.close(screen)
    os.close(terminal)


def test_logs_follow_and_no_secret_is_shown(bench, daemon):
    bench.plugin()
    bench.plugin("q", before="print('from q', file=sys.stderr)")
    bench.configure(p={"secrets": ["DUMMY"]}, q={})
    bench.env["DUMMY"] = SECRET
    client = daemon.start().connect()
    client.call(tool="q__run")
    assert client.text("text = len(os.environ['DUMMY'])") == str(len(SECRET))
    command = bench.command("logs", "p", "-f", "--json", "--socket", daemon.path)
    follower = bench.start(command, stdout=subprocess.PIPE)
    entries = map(json.loads, follower.stdout)
    assert next(entries)["plugin"] == "p"
    client.call("print('mine is', os.environ['DUMMY'], file=sys.stderr); os._exit(3)")
    assert next(each for each in entries if each["kind"] == "exited")["plugin"] == "p"

    logs = daemon.operate("logs").stdout
    assert re.search(r"q/s: says: from q\n(.*\n)*.*p/s: says: mine is ", logs)
    assert "from q" not in daemon.operate("logs", "p").stdout
    assert daemon.operate("logs", "--last", "1").stdout.count("\n") == 1
    status = json.dumps(daemon.json("status"))
    assert daemon.stop() == follower.wait(TIMEOUT) == 0
    saved = daemon.operate("logs")
    assert (saved.returncode, saved.stdout.startswith(logs)) == (0, True)
    assert saved.stderr == "plugsup: no daemon is running, so this is the saved log\n"
    assert list(daemon.json("logs", "q", "--last", "1")) == [
        "time",
        "kind",
        "plugin",
        "name",
        "message",
    ]
    assert daemon.operate("logs", "-f").returncode == 1
    assert SECRET not in saved.stdout + status + daemon.log.read_text()


def test_a_suspended_daemon_hangs_no_command(bench, daemon, monkeypatch):
    daemon.start().process.send_signal(signal.SIGSTOP)
    eventually(lambda: psutil.Process(daemon.process.pid).status() == psutil.STATUS_STOPPED)
    monkeypatch.setattr("supervisor.cli.control.ANSWER_TIMEOUT", 0.05)
    for command in ("status", "top", "logs"):
        done = daemon.operate(command)
        assert (done.returncode, f"`kill -CONT {daemon.process.pid}`" in done.stderr) == (1, True)


async def test_the_log_is_bounded_for_a_reader_that_never_reads():
    log = LogBuffer(HISTORY)
    with log.follow() as reader:
        log.add(Event("output", "quiet", "s", "once"))
        for _ in range(2 * BACKLOG - 1):
            log.add(Event("output", "noisy", "s", "again"))
        notice, *kept = await reader.take()
    assert (len(kept), notice.event.message.split()[0]) == (BACKLOG, str(BACKLOG))
    first, *rest = log.history(None, 10_000)
    assert (first.event.message, len(rest)) == ("once", HISTORY)


def test_a_reload_restarts_only_what_changed_and_survives_a_bad_config(
    bench, daemon, blocking_code
):
    for name in ("p", "same", "gone", "new"):
        bench.plugin(name)
    bench.configure(p={}, same={}, gone={})
    client = daemon.start().connect()
    assert len(client.names()) == 3
    client.call(tool="same__run")
    same = daemon.child("same")["pid"]
    call = client.begin(blocking_code)
    eventually(lambda: bench.lines("calls"))

    bench.configure(p={"env": {"NEW": "yes"}}, same={}, new={})
    assert daemon.json("reload")["changes"] == {"p": "changed", "gone": "removed", "new": "added"}
    (bench.data() / "go").touch()
    assert text_of(client.reply(call)) == "7"
    assert client.text("text = os.environ['NEW']") == "yes"
    assert client.text("text = 1", "new__run") == "1"
    assert client.names() == ["new__run", "p__run", "same__run"]
    assert daemon.operate("reload").stdout == "Nothing changed.\n"

    bench.configure(p={"memory": "lots"})
    refused = daemon.operate("reload")
    assert refused.returncode == 1
    assert "lots" in refused.stderr
    assert "lots" in daemon.operate("status").stdout
    assert client.text("text = os.environ['NEW']") == "yes"
    assert daemon.child("same")["pid"] == same


def test_nothing_survives_a_reload_an_eject_or_a_killed_daemon(bench, daemon, account):
    stubborn = puppet_server(before="signal.signal(15, signal.SIG_IGN)", after="time.sleep(100)")
    root = bench.plugin(servers={"s": {"command": "./wrapper", "args": stubborn["args"]}})
    write(root / "wrapper", '#!/bin/sh\ntrap "" TERM\npython3 "$@"\nsleep 100\n', 0o755)
    bench.configure(p={"stop_timeout": 0.1})
    client = daemon.start().connect()

    def reload():
        bench.configure(p={"stop_timeout": 0.1, "processes": 99})
        assert daemon.json("reload") == {"changes": {"p": "changed"}}

    for end in (reload, lambda: daemon.json("eject", "p"), daemon.kill):
        daemon.json("restore", "p")
        assert client.text("text = 1") == "1"
        tree = set(bench.plugin_processes())
        assert len(tree) >= 2
        end()
        eventually(lambda tree=tree: not tree & set(bench.plugin_processes()))
    assert bench.plugin_processes() == []
