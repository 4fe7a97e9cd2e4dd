"""Write this release's home, with its real commands. Once released, a home is never changed.

    .venv/bin/pytest tests/release/record.py

It needs npm. The file's name keeps it out of `make test`.
"""

import json
import os
import shutil
import sys
from importlib.metadata import version

from tests.agent.flows import sketch
from tests.daemon.conftest import Daemon
from tests.edges.at_reaching import visit
from tests.release import stored
from tests.release.stored import lines, succeed
from tests.support.client import text_of
from tests.support.endpoints import Endpoint
from tests.support.registries import Registry
from tests.support.workbench import PROJECT, write

SERVER = """#!/usr/bin/env python3
# Each tool adds `text` to a file in the data folder and one in HOME, and answers with both.
import json, os, sys

def keep(folder, text):
    with open(os.environ[folder] + "/kept", "a+") as file:
        file.write(text)
        return file.seek(0) or file.read()

for request in map(json.loads, sys.stdin):
    answer = {"error": {"code": -32601, "message": "no"}}
    if request["method"] == "initialize":
        answer = {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}}
    elif request["method"] == "tools/list":
        names = os.environ.get("TOOLS", "keep").split()
        tools = [{"name": name, "inputSchema": {"type": "object"}} for name in names]
        answer = {"result": {"tools": tools}}
    elif request["method"] == "tools/call":
        given = request["params"].get("arguments") or {}
        kept = [keep(folder, given.get("text", "")) for folder in ("PLUGIN_DATA", "HOME")]
        text = " ".join([*kept, os.environ.get("PHRASE", "")]).strip() + "." * given.get("pad", 0)
        answer = {"result": {"content": [{"type": "text", "text": text}]}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""
CONFIG = """version = 1

[plugins.near]
path = "../plugins/near"
pin = true

[plugins.packed]
path = "../plugins/packed"

[plugins.far]
path = "../plugins/far"
"""
# The bundled plugins that store anything.
RUN_CONFIG = """bundled = ["ask", "todo", "advisor"]

[plugins.memory]
options = { consolidate = true }
powers = ["model", "transcript"]

[plugins.goal]
options = { lifecycle = true }

[plugins.spill]
options = { max_inline_bytes = 400 }
"""


def lay_out(bench, name, folder, entry=None):
    root = bench.plugin(name, {"s": entry or {"command": "./server"}}, bench.folder / folder / name)
    (root / "puppet.py").unlink()
    if not entry:
        write(root / "server", SERVER, 0o755)
    return root


def manage_plugins(bench, authority):
    near, kept = lay_out(bench, "near", "plugins"), lay_out(bench, "kept", "sources")
    lay_out(bench, "packed", "plugins", {"command": "npx", "args": ["-y", "packed"]})
    lay_out(bench, "far", "plugins", authority.server.entry)
    asking = sketch.gather("ask", "colour", next=sketch.go("keep"), resolvers=[sketch.COLOURS])
    keeping = sketch.act("keep", sketch.go("say"), "keep", approval=True)
    sketch.install(near, sketch.flow(asking, keeping, sketch.say("say", "${state.colour} it is")))
    write(kept / "skills/hint/SKILL.md", "---\nname: hint\ndescription: A hint.\n---\nFirst.\n")
    write(bench.state / "config.toml", CONFIG)
    write(bench.state / "run.toml", RUN_CONFIG)

    succeed(bench, "secret", "set", "PHRASE", "--file", input=stored.SECRET)
    succeed(bench, "token", "create", "laptop", "--stdin", input=stored.TOKEN)
    succeed(bench, "grant", "near", "--secret", "PHRASE", "--write", "${WORKSPACE}")
    succeed(bench, "grant", "near", "--private-copy")
    succeed(bench, "grant", "far", "--host", authority.server.host)
    succeed(bench, "login", "far", "--file")
    succeed(bench, "prepare", "packed")
    succeed(bench, "install", kept, "--yes")
    succeed(bench, "grant", "kept", "--env", "PHRASE=granted")
    write(kept / "skills/hint/SKILL.md", "---\nname: hint\ndescription: A hint.\n---\nSecond.\n")
    succeed(bench, "update", "kept", "--yes")

    servers = {"wrapped": {"command": "python3", "args": ["-c", SERVER]}}
    client = write(bench.home / ".claude.json", json.dumps({"mcpServers": servers}))
    bench.env["PLUGSUP_NO_TRIAL"] = ""  # Only a server that has been tried leaves its client.
    succeed(bench, "import", "claude-code", "--yes", "--rewrite")
    client.unlink()


def use_plugins(bench):
    daemon = Daemon(bench).start()
    client = daemon.connect()
    for name in ("near", "packed", "kept", "wrapped"):
        assert name in text_of(
            client.ask("tools/call", name=f"{name}__keep", arguments={"text": name})
        )
    succeed(bench, "grant", "near", "--env", "TOOLS=keep extra")
    daemon.json("reload")
    assert "near__extra" not in client.names()
    client.close()
    daemon.stop()
    shutil.rmtree(daemon.path.parent)

    (turn,) = lines(bench, "flow", "run", "f", "--message", "blue")
    assert turn["question"], turn
    item = {"id": "a", "content": "Buy milk", "status": "pending"}
    steps = [
        ("learn", {"lesson": "Milk is on aisle nine."}),
        ("update_plan", {"items": [item]}),
        ("kept__keep", {"pad": 500}),
        ("ask", {"question": "Which shop?"}),
    ]
    with Endpoint("openai", steps) as endpoint:
        bench.env |= endpoint.env
        words = (
            "Shop.",
            "--goal",
            "There is milk.",
            "--model",
            endpoint.model,
            "--config",
            "../state/run.toml",
        )
        events = lines(bench, "run", *words)
    assert events[-1]["stop_reason"] == "parked"
    assert not any(each.get("is_error") for each in events), events


def test_record(bench, monkeypatch):
    (work := bench.folder / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setattr("webbrowser.open", visit)
    with stored.remote_server() as authority, Registry(bench, monkeypatch) as registry:
        registry.npm("packed", files={"server.js": SERVER})
        manage_plugins(bench, authority)
        use_plugins(bench)
    with monkeypatch.context() as plain:
        plain.setattr(os, "environ", {"HOME": str(bench.home)})
        plain.setattr(sys, "executable", "/usr/bin/python3")
        plain.setattr(bench, "env", {})
        succeed(bench, "service", "install")

    for path in (registry.npmrc, registry.uv_toml, *bench.folder.glob("*.log")):
        path.unlink()
    here = stored.particulars(str(bench.folder), authority.server.host)
    changes = list(zip(here, stored.particulars(stored.BASE, stored.HOST), strict=True))
    changes += [(registry.host, stored.HOST), (str(PROJECT), "/PROGRAM")]
    shutil.rmtree(target := stored.HOMES / version("plugin-supervisor"), ignore_errors=True)
    stored.move(bench.folder, target, changes)
