"""A bug of plugsup's own costs one request, and leaves a traceback in the daemon's log."""

import signal
import subprocess
import sys

import trio

from supervisor import open_kernel
from supervisor.bugs import log_bug
from supervisor.daemon.log import open_log
from tests.support.workbench import eventually

# Runs the command that follows it, `python -P -m supervisor ...`, with a bug patched in.
WITH_A_BUG = """
import sys
from supervisor.__main__ import main
from supervisor import embed
from supervisor.gateway.changes import ChangeNotifier

def buggy(self, uri):
    raise ValueError(uri)

ChangeNotifier.unsubscribe = embed.reload = buggy
del sys.argv[: sys.argv.index("supervisor")]
main()
"""


def test_a_traceback_stays_text_and_never_blocks_the_daemon(daemon):
    daemon.launch(wrapper=[sys.executable, "-c", WITH_A_BUG], stderr=subprocess.PIPE)
    eventually(daemon.path.exists)
    client = daemon.connect()
    for _ in range(200):  # Many times what the unread pipe holds.
        reply = client.ask("resources/unsubscribe", uri="\x1b[2J\n<0>forged " + "x" * 400)
        assert "see its log" in reply["error"]["message"]
    assert client.ask("ping")["result"] == {}
    assert "in buggy" in daemon.operate("logs").stdout
    lines = daemon.process.stderr.read(10_000).decode().splitlines()[:-1]
    assert all(line.startswith("plugsup: ") and line.isprintable() for line in lines)
    assert any("ValueError" in line and "forged" in line for line in lines)
    assert any(line.endswith("in buggy") for line in lines)


def test_a_bug_in_a_reload_does_not_end_the_daemon(daemon):
    daemon.launch(wrapper=[sys.executable, "-c", WITH_A_BUG])
    eventually(daemon.path.exists)
    client = daemon.connect()
    assert client.ask("ping")["result"] == {}
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: "in buggy" in daemon.log.read_text())
    assert "a reload failed" in daemon.operate("logs").stdout
    assert "see its log" in daemon.operate("reload").stderr
    assert client.ask("ping")["result"] == {}


async def test_a_worker_thread_may_log_a_bug(capfd):
    async with open_kernel() as kernel, open_log(kernel, kinds=()) as log:
        with log.follow() as follower:
            await trio.to_thread.run_sync(log_bug, "a thread", KeyError())
            entries = await follower.take()
    assert [entry.event.message.split()[-1] for entry in entries] == ["error:", "KeyError"]
    assert capfd.readouterr().err.count("plugsup: KeyError") == 1
