"""Extensions under the daemon, where each connection is a run and idle children stop."""

import json
import shutil

from tests.support.client import MODERN, text_of
from tests.support.workbench import PROJECT, eventually


def test_a_gate_holds_for_each_connection_after_idling_and_from_the_cache(bench, daemon):
    bench.plugin()
    shutil.copytree(PROJECT / "examples/guard", bench.plugins / "guard")
    entries = {"p": {}, "guard": {"gate": True, "idle_timeout": 0.4}}
    bench.configure('[gateway]\ntools = "search"', **entries)

    def call(client, tool, code=""):
        arguments = {"name": tool, "arguments": {"code": code}}
        return text_of(client.ask("tools/call", name="call_tool", arguments=arguments))

    daemon.start()
    first, second = daemon.connect(), daemon.connect(version=MODERN)
    assert "refused" in call(first, "p__run", "'rm -rf'")
    eventually(lambda: daemon.child("guard")["state"] == "idle")
    for client in (first, second):
        assert "refused" in call(client, "p__run", "'rm -rf'")
    assert [call(each, "guard__denials") for each in (first, second)] == ["2", "1"]
    assert list(daemon.json("describe")["gates"]) == ["guard:main"]

    daemon.stop()
    client = daemon.start().connect()
    assert "refused" in call(client, "p__run", "'rm -rf'")
    assert call(client, "p__run") == "run"
    assert "rm -rf" not in json.dumps(bench.received("tools/call"))
