"""Real daemons and `plugsup connect` processes for the tests."""

import json
import socket
import subprocess

import pytest

from supervisor.connect.address import short_address
from tests.support.client import TIMEOUT, Client
from tests.support.workbench import eventually


class Daemon:
    """Real daemons, one at a time, on a socket of the test's own."""

    def __init__(self, bench):
        self.bench = bench
        # Longer than a socket's address may be.
        self.path = bench.folder / ("deep-" * 20) / "d.sock"
        self.log = bench.folder / "daemon.log"
        self.process = None

    def launch(self, *arguments, wrapper=(), **options):
        arguments = "daemon", "--socket", self.path, *arguments
        with self.log.open("wb") as log:
            if wrapper or options:
                command = [*wrapper, *self.bench.command(*arguments)]
                self.process = self.bench.start(command, **{"stderr": log, **options})
            else:
                self.process = self.bench.fork(arguments, log)
        return self

    def start(self, *arguments, **options):
        self.launch(*arguments, **options)
        eventually(lambda: self.said("listening on") or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def said(self, text):
        return text in self.log.read_text()

    def stop(self):
        self.process.terminate()
        return self.process.wait(TIMEOUT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def bridge(self, *arguments, **options):
        command = self.bench.command("connect", "--socket", self.path, *arguments)
        return self.bench.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)

    def connect(self, *arguments, version="2025-11-25", capabilities=None, cwd=None):
        return Client(self.bridge(*arguments, cwd=cwd), self.log, version, capabilities)

    def dial(self, hello=None):
        """A bare connection, which has sent this first line."""
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(TIMEOUT)
        with short_address(str(self.path)) as address:
            connection.connect(address)
        if hello is not None:
            connection.sendall(
                hello if isinstance(hello, bytes) else json.dumps(hello).encode() + b"\n"
            )
        return connection

    def operate(self, *arguments):
        return self.bench.manage(*arguments, "--socket", self.path)

    def json(self, *arguments):
        done = self.operate(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def children(self, state=None):
        return [row for row in self.json("status")["children"] if state in (None, row["state"])]

    def child(self, plugin="p"):
        (found,) = [row for row in self.children() if row["plugin"] == plugin]
        return found


@pytest.fixture
def daemon(bench):
    for name in ("NOTIFY_SOCKET", "JOURNAL_STREAM", "WATCHDOG_USEC"):
        bench.env[name] = ""
    return Daemon(bench)


@pytest.fixture
def blocking_code():
    """Code for a call that goes on until the file `go` appears in its plugin's data folder."""
    return "note('calls', id)\nwhile not os.path.exists(DATA + '/go'): time.sleep(0.02)\ntext = 7"
