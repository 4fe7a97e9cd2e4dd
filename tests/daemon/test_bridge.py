"""`plugsup connect`, against real daemons."""

import json
import subprocess
import sys
from pathlib import Path

import trio

from supervisor.daemon.listener import listening
from tests.support.client import MODERN, TIMEOUT, text_of
from tests.support.workbench import eventually

CHANGED, UPDATED = "notifications/tools/list_changed", "notifications/resources/updated"
LOG = "send(method='notifications/message', params=dict(level=%r, data=1))\n"


def test_agents_outlive_a_killed_daemon_and_only_the_interrupted_call_fails(
    bench, daemon, blocking_code
):
    on = {
        "resources/list": "result = {'resources': [{'uri': 'note://a', 'name': 'a'}]}",
        "resources/subscribe": "result = {}",
    }
    capabilities = {"tools": {}, "resources": {"subscribe": True}}
    daemon.start(root := bench.plugin(capabilities=capabilities, on=on))
    old, new = daemon.connect(), daemon.connect(version=MODERN)
    hasty = daemon.connect("--wait", "0.5")
    listen = new.send("subscriptions/listen", notifications={"toolsListChanged": True})
    new.notification("notifications/subscriptions/acknowledged")
    (resource,) = old.ask("resources/list")["result"]["resources"]
    assert old.ask("resources/subscribe", uri=resource["uri"])["result"] == {}
    assert old.ask("logging/setLevel", level="error")["result"] == {}
    call = old.begin(blocking_code)
    eventually(lambda: bench.lines("calls"))

    daemon.kill()
    assert "outcome of this call is unknown" in text_of(old.reply(call))
    assert "was not made" in hasty.text("note('calls', 'late')")
    waiting = [(client, client.begin("text = 1")) for client in (old, new)]
    new.unclaimed.clear()
    daemon.start(root)
    assert [text_of(client.reply(id)) for client, id in waiting] == ["1", "1"]
    old.notification(CHANGED)
    assert listen in new.notification(CHANGED)["params"]["_meta"].values()
    assert old.notification(UPDATED)["params"] == {"uri": resource["uri"]}
    eventually(lambda: len(bench.received("resources/subscribe")) == 2)
    old.call(
        LOG % "info" + LOG % "error" + f"send(method={UPDATED!r}, params=dict(uri='note://a'))"
    )
    assert old.notification("notifications/message")["params"]["level"] == "error"
    assert old.notification(UPDATED)["params"]["uri"] == resource["uri"]
    assert {each.get("method") for each in old.unclaimed + new.unclaimed} <= {
        f"notifications/{kind}/list_changed" for kind in ("tools", "prompts", "resources")
    }
    assert len(bench.lines("calls")) == 1
    assert [client.close() for client in (old, new, hasty)] == [0, 0, 0]


def test_half_a_reply_is_not_passed_on(daemon):
    with listening(str(daemon.path), None) as listener:
        daemon.log.touch()
        client = daemon.connect(version=None)
        call = client.begin()
        with listener.socket.accept()[0] as connection, connection.makefile("rb") as lines:
            assert json.loads(lines.readline())["command"] == "connect"
            connection.sendall(b'{"result":{}}\n')
            lines.readline()
            connection.sendall(b'{"jsonrpc":"2.0","id":%d,"result":{"content":[' % call)
        assert json.loads(client.read_line())["result"]["isError"]


def test_it_is_small_and_carries_large_lines_and_piped_input(bench, daemon):
    bench.plugin()
    bench.configure("[limits]\nmessage_bytes = 4_000_000", p={})
    client = daemon.start().connect()
    assert client.text("text = 1") == "1"
    status = Path(f"/proc/{client.process.pid}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) < 15 * 1024
    # Both are written before either is read.
    calls = [client.begin(f"text = '{letter * 3_000_000}'") for letter in "ab"]
    assert [text_of(client.reply(id)) for id in calls] == [letter * 3_000_000 for letter in "ab"]
    assert "message_bytes" in client.call("#" * 5_000_000)["error"]["message"]
    last = client.begin("time.sleep(0.1); text = 2")
    client.process.stdin.close()
    assert text_of(client.reply(last)) == "2"
    assert client.process.wait(TIMEOUT) == 0


def test_with_no_daemon_it_says_how_to_start_one(bench, daemon):
    done = bench.run("connect", "--socket", daemon.path, "--wait", "0.1", stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "`plugsup daemon`" in done.stderr
    assert bench.run("connect", "--socket", daemon.path, "--workspace", "absent").returncode == 2


async def test_the_sdk_client_works_in_both_eras_across_a_restart(bench, daemon):
    from mcp import Client, StdioServerParameters

    root = bench.plugin()
    await trio.to_thread.run_sync(daemon.start, root)
    arguments = ["-m", "supervisor", "connect", "--socket", str(daemon.path)]
    server = StdioServerParameters(command=sys.executable, args=arguments)
    async with Client(server, mode="legacy") as old, Client(server, mode="auto") as new:
        assert new.protocol_version == MODERN != old.protocol_version
        for starts in ("1", "2"):
            for client in (old, new):
                assert [tool.name for tool in (await client.list_tools()).tools] == ["p__run"]
                result = await client.call_tool("p__run", {"code": "text = starts"})
                assert result.content[0].text == starts
            if starts == "1":
                assert await trio.to_thread.run_sync(daemon.stop) == 0
                daemon.launch(root)
