"""A direct connection, and each of plugsup's fronts with sandbox, policy, pins and audit on."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from bench.clients import Http, StatelessHttp, Stdio
from bench.rig import ECHO_SERVER, Ready, Stage, free_ports

SCHEMAS = "https://agent-plugins.org/schemas/1.0.0"
# The audit log is always on, and so is the sandbox unless a config says otherwise.
ENTRY = """
[plugins.{0}]
path = "plugins/{0}"
pin = true
tools = {{ allow = ["echo", "send_*"], ask = ["send_*"], deny = ["delete_*"] }}
"""


def direct(stage: Stage, count: int) -> Ready:
    processes = [stage.spawn("python3", ECHO_SERVER) for _ in range(count)]
    return Ready.of_each([Stdio(each).greet() for each in processes])


def serve(stage: Stage, count: int) -> Ready:
    write_plugins(stage, count)
    return stage.listed(Stdio(plugsup(stage, "serve")).greet(), count)


def connect(stage: Stage, count: int) -> Ready:
    write_plugins(stage, count)
    plugsup(stage, "daemon")
    return stage.listed(Stdio(plugsup(stage, "connect")).greet(), count)


def http(stage: Stage, count: int, kind: type[Http] = Http) -> Ready:
    write_plugins(stage, count)
    token = plugsup(stage, "token", "create", "bench").communicate()[0].decode().strip()
    stage.processes.clear()
    (port,) = free_ports(1)
    plugsup(stage, "daemon", "--http", port)
    client = stage.until(lambda: kind(port, "/mcp", authorization=f"Bearer {token}").greet())
    return stage.listed(client, count)


def stateless(stage: Stage, count: int) -> Ready:
    return http(stage, count, StatelessHttp)


def plugsup(stage: Stage, *arguments: object) -> subprocess.Popen:
    home = str(stage.folder / "home")
    return stage.spawn(sys.executable, "-m", "supervisor", *arguments, PLUGSUP_HOME=home)


def write_plugins(stage: Stage, count: int) -> None:
    """Once for a stage, so that a second start finds what the first has cached."""
    if (stage.folder / "home/plugins/s0").exists():
        return
    server = {"type": "stdio", "command": "python3", "args": ["${PLUGIN_ROOT}/echo_server.py"]}
    servers = {"$schema": f"{SCHEMAS}/mcp.schema.json", "mcpServers": {"echo": server}}
    for name in (f"s{number}" for number in range(count)):
        folder = write_plugin(stage, name, ENTRY.format(name))
        shutil.copy(ECHO_SERVER, folder)
        (folder / "mcp.json").write_text(json.dumps(servers))


def write_plugin(stage: Stage, name: str, entry: str, **manifest: object) -> Path:
    (folder := stage.folder / "home/plugins" / name).mkdir(parents=True)
    manifest |= {"$schema": f"{SCHEMAS}/plugin.schema.json", "name": name}
    (folder / "plugin.json").write_text(json.dumps(manifest))
    with (stage.folder / "home/config.toml").open("a") as config:
        config.write(entry)
    return folder


WAYS = {
    "direct": direct,
    "plugsup serve": serve,
    "plugsup connect": connect,
    "plugsup HTTP": http,
    "plugsup HTTP, stateless": stateless,
}
