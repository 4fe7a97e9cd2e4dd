"""The daemon, with the test in systemd's place."""

import os
import signal
import socket
import sys

import pytest

from supervisor.connect.address import short_address
from tests.support.client import TIMEOUT, text_of
from tests.support.workbench import eventually

ACTIVATE = """import os, sys
os.dup2(int(sys.argv[1]), 3)
os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS="1")
os.execv(sys.argv[2], sys.argv[2:])"""


def bound(path, kind):
    path.parent.mkdir(exist_ok=True)
    made = socket.socket(socket.AF_UNIX, kind)
    made.settimeout(TIMEOUT)
    with short_address(str(path)) as address:
        made.bind(address)
    return made


@pytest.fixture
def notified(bench, daemon):
    """Waits for the next notification that has this field."""
    bench.env |= {"NOTIFY_SOCKET": str(bench.folder / "notify"), "WATCHDOG_USEC": "1500000"}

    def wait(field):
        while True:
            fields = dict(line.split("=", 1) for line in inbox.recv(4096).decode().splitlines())
            if field in fields:
                return fields

    with bound(bench.folder / "notify", socket.SOCK_DGRAM) as inbox:
        yield wait


def test_it_reports_each_stage_and_a_stop_lets_a_call_finish(
    bench, daemon, notified, blocking_code
):
    bench.plugin(before="print('<0>forged\\x1b', file=sys.stderr)")
    bench.configure(p={})
    daemon.log.touch()
    bench.env["JOURNAL_STREAM"] = f"{daemon.log.stat().st_dev}:{daemon.log.stat().st_ino}"
    daemon.launch()
    assert notified("READY")["STATUS"] == "Serving 1 plugin"
    client = daemon.connect()
    call = client.begin(blocking_code)
    assert notified("WATCHDOG") == {"WATCHDOG": "1"}

    bench.configure("nonsense")
    daemon.process.send_signal(signal.SIGHUP)
    assert notified("RELOADING")["MONOTONIC_USEC"].isdecimal()
    assert "old config" in notified("READY")["STATUS"]

    eventually(lambda: bench.lines("calls"))
    daemon.process.terminate()
    notified("STOPPING")
    assert "no daemon" in daemon.operate("status").stderr
    (bench.data() / "go").touch()
    assert text_of(client.reply(call)) == "7"
    assert daemon.process.wait(TIMEOUT) == 0
    assert (bench.plugin_processes(), daemon.path.exists()) == ([], False)
    lines = daemon.log.read_text().splitlines()
    assert "<6>p/s: says: <0>forged\\x1b" in lines
    assert {line[:3] for line in lines} <= {"<4>", "<5>", "<6>"}


def test_an_activated_socket_outlasts_its_daemons(bench, daemon, blocking_code, tmp_path_factory):
    daemon.path = tmp_path_factory.mktemp("s") / "s"
    root = bench.plugin()
    with bound(daemon.path, socket.SOCK_STREAM) as listener:
        listener.listen()
        fd = os.dup(listener.fileno())
        options = {"wrapper": [sys.executable, "-Sc", ACTIVATE, str(fd)], "pass_fds": [fd]}
        client = daemon.connect(version=None)
        call = client.begin(blocking_code)
        daemon.start(root, **options)
        eventually(lambda: bench.lines("calls"))
        daemon.process.terminate()
        eventually(lambda: daemon.said("stopping"))
        assert daemon.stop() == 0  # The second signal does not wait for the call.
        assert client.reply(call)["result"]["isError"]
        call = client.begin("text = 'LISTEN_FDS' in os.environ")
        daemon.start(root, **options)
        os.close(fd)
        assert text_of(client.reply(call)) == "False"
