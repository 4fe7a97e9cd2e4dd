"""`connect --start`, and the life of the daemon that it starts."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from supervisor.connect.address import DaemonError, ask
from tests.support.client import TIMEOUT, Client
from tests.support.workbench import eventually


class OnDemand:
    """Agents that run `connect --start`, and the daemons that they start."""

    def __init__(self, bench):
        self.bench = bench
        self.socket = bench.state / "daemon.sock"
        self.log = bench.folder / "bridge.log"

    def bridge(self, *arguments, program=None, **options):
        command = [*(program or self.bench.command()), "connect", "--start", *arguments]
        with self.log.open("ab") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            return self.bench.start(command, **pipes | options)

    def connect(self, *arguments, **options):
        return Client(self.bridge(*arguments, **options), self.log, "2025-11-25")

    def status(self):
        """What the daemon says of itself, or {} if there is none."""
        try:
            return ask(str(self.socket), "status", TIMEOUT)["daemon"]
        except DaemonError:
            return {}

    def daemons(self):
        processes = psutil.process_iter(["cmdline"])
        ending = ["--on-demand", "--socket", str(self.socket)]
        return [each for each in processes if (each.info["cmdline"] or [])[-3:] == ending]


@pytest.fixture
def on_demand(bench):
    bench.plugin()
    bench.configure(p={"sandbox": "none"})
    yield (fixture := OnDemand(bench))
    bench.close()
    for daemon in fixture.daemons():
        with suppress(psutil.NoSuchProcess):
            daemon.kill()


def test_ten_agents_at_once_get_one_daemon_which_outlives_all_that_they_kill(on_demand):
    leaked, held = os.pipe()
    options = {"start_new_session": True, "pass_fds": [held], "stderr": subprocess.PIPE}
    bridges = [on_demand.bridge(**options) for _ in range(10)]
    os.close(held)
    agents = [Client(bridge, on_demand.log, "2025-11-25") for bridge in bridges]
    assert len({agent.text("text = os.getpid()") for agent in agents}) == 1
    [daemon] = on_demand.daemons()
    assert (daemon.cwd(), on_demand.status()["agents"]) == ("/", 10)
    for bridge in bridges:
        assert psutil.Process(bridge.pid).children() == []
        os.killpg(bridge.pid, signal.SIGKILL)
        # The daemon holds none of their pipes open.
        assert (bridge.stdout.read(), bridge.stderr.read()) == (b"", b"")
    with open(leaked, "rb") as pipe:
        assert pipe.read() == b""
    assert on_demand.connect().text() == "run"
    assert on_demand.status()["pid"] == daemon.pid
    on_demand.socket.unlink()  # As at a logout. Its agent goes on with a new one.
    eventually(lambda: daemon not in on_demand.daemons())


def test_a_daemon_that_cannot_start_says_why_and_is_tried_again(on_demand, bench):
    config = bench.state / "config.toml"
    good = config.read_text()
    agent = on_demand.connect()
    config.write_text("[")
    os.kill(on_demand.status()["pid"], signal.SIGKILL)
    eventually(lambda: not on_demand.daemons())
    assert on_demand.bridge().wait(TIMEOUT) == 1
    assert f"plugsup: the daemon could not start: {config}" in on_demand.log.read_text()
    assert f"not made, since the daemon could not start: {config}" in agent.text()
    config.write_text(good)
    assert agent.text() == "run"
