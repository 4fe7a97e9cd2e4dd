"""A call is not timed out for being long, nor for plugsup's own absence."""

import signal
import time

import trio

from supervisor import open_kernel
from supervisor.kernel.servers import delivery
from tests.support.client import text_of
from tests.support.workbench import eventually, run, until, write

WAIT = "note('began', ''); "
WAIT += "exec('while not os.path.exists(DATA + \"/go\"): time.sleep(0.01)'); note('done', '')"


def test_a_reply_that_came_while_plugsup_was_stopped_is_delivered(bench):
    bench.plugin()
    bench.configure(p={"call_timeout": 1})
    client = bench.serve()
    client.names()
    call = client.begin(f"{WAIT}; text = 'x' * 300_000")
    eventually(lambda: bench.lines("began"))
    client.process.send_signal(signal.SIGSTOP)
    write(bench.data() / "go", "")
    time.sleep(1.5)
    client.process.send_signal(signal.SIGCONT)
    assert text_of(client.reply(call)) == "x" * 300_000


async def test_a_cancelled_call_finds_a_hang_unless_another_is_still_wanted(bench, monkeypatch):
    monkeypatch.setattr(delivery, "HANG_SECONDS", 0)
    bench.plugin(serial=True)
    bench.configure(p={"probe_timeout": 0.05})
    async with open_kernel() as kernel:
        async with trio.open_nursery() as wanted:
            wanted.start_soon(run, kernel, WAIT)
            await until(lambda: bench.lines("began"))
            with trio.move_on_after(0.05):
                await run(kernel)
            await trio.sleep(0.3)
            assert not bench.audit("exit")
            wanted.cancel_scope.cancel()
        await until(lambda: bench.audit("exit"))
    assert "it hung" in bench.audit("exit")[0]["reason"]


def test_a_start_is_not_charged_for_the_time_that_plugsup_was_stopped(bench):
    bench.plugin(before="while not os.path.exists(DATA + '/go'): time.sleep(0.01)")
    bench.configure(p={"start_timeout": 1.5})
    client = bench.serve(version=None)
    listing = client.send("tools/list")
    eventually(lambda: bench.lines("starts"))
    client.process.send_signal(signal.SIGSTOP)
    time.sleep(1.6)
    client.process.send_signal(signal.SIGCONT)
    write(bench.data() / "go", "")
    assert [tool["name"] for tool in client.reply(listing)["result"]["tools"]] == ["p__run"]
    assert not bench.audit("exit")
