"""Two real daemons, as on two machines. They are slow to start, so the tests are one."""

import itertools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import trio

from tests.support.client import TIMEOUT
from tests.support.workbench import PROJECT, Workbench, eventually, need

NODE_MODULES = PROJECT / "tests/published/node_modules"
TOKEN = "the-same-token-on-both-of-the-machines"
TWO_ROUNDS = """if 'requestState' in params: text = params['requestState'] + behaviour['machine']
else: result = {'resultType': 'input_required', 'requestState': behaviour['machine']}"""


@pytest.fixture
def machines(tmp_path):
    benches = []
    for name in "ab":
        (tmp_path / name).mkdir()
        benches.append(bench := Workbench(tmp_path / name))
        bench.env |= {"NOTIFY_SOCKET": "", "JOURNAL_STREAM": "", "TOKEN": TOKEN}
        bench.plugin(era="modern", machine=name)
        bench.configure(p={})
        bench.manage("token", "create", "shared", "--stdin", input=TOKEN)
        bench.socket, bench.log = bench.folder / "d.sock", bench.folder / "log"
        with bench.log.open("wb") as log:
            command = bench.command("daemon", "--socket", bench.socket, "--http", "0")
            bench.daemon = bench.start(command, stderr=log)
    yield benches
    for bench in benches:
        bench.close()


def url_of(bench):
    eventually(lambda: "listening on" in bench.log.read_text() or bench.daemon.poll() is not None)
    assert bench.daemon.poll() is None, bench.log.read_text()
    return re.search(r"http://127\.0\.0\.1:\d+/mcp", bench.log.read_text())[0]


async def take_turns(visitors):
    turns = itertools.cycle(visitors)
    calls = [await next(turns).call("text = behaviour['machine']") for _ in range(4)]
    assert [await each.text() for each in calls] == ["a", "b", "a", "b"]
    # The second round of one request may reach the other machine.
    first = (await (await next(turns).call(TWO_ROUNDS)).message())["result"]
    second = await next(turns).call(TWO_ROUNDS, requestState=first["requestState"])
    assert await second.text() == "ab"
    # A legacy session may not.
    session = {"mcp_session_id": (await visitors[0].session()).headers["mcp-session-id"]}
    assert [await each.status("DELETE", **session) for each in visitors[::-1]] == [404, 200]


def test_daemons_share_stateless_calls_and_serve_the_typescript_sdk(machines, http_client):
    urls = [url_of(each) for each in machines]
    trio.run(take_turns, [http_client(url, TOKEN) for url in urls])

    need(shutil.which("node") and NODE_MODULES.exists(), "no TypeScript SDK: run tests/prepare.sh")
    bench = machines[0]
    bridge = bench.command("connect", "--socket", bench.socket)
    command = ["node", Path(__file__).with_name("client.mjs"), NODE_MODULES, urls[0], *bridge]
    output = subprocess.check_output(command, env=os.environ | bench.env, timeout=TIMEOUT)
    assert list(map(json.loads, output.splitlines())) == [[["p__run"], "42"]] * 2

    bench.daemon.terminate()
    assert bench.daemon.wait(TIMEOUT) == 0
    assert not re.search(f"Traceback|failed|{TOKEN}", bench.log.read_text())
