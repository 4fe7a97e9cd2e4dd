"""Echo plugins, `plugsup serve` over them, and the thinnest MCP client there can be."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ECHO_SERVER = Path(__file__).with_name("echo_server.py")
SCHEMAS = "https://agent-plugins.org/schemas/1.0.0"


def make_plugin(folder: Path, *args: str, **env: str) -> Path:
    folder.mkdir(parents=True)
    shutil.copy(ECHO_SERVER, folder)
    argv = ["${PLUGIN_ROOT}/echo_server.py", *args]
    server = {"type": "stdio", "command": "python3", "args": argv, "env": env}
    manifest = {"$schema": f"{SCHEMAS}/plugin.schema.json", "name": folder.name}
    servers = {"$schema": f"{SCHEMAS}/mcp.schema.json", "mcpServers": {"echo": server}}
    (folder / "plugin.json").write_text(json.dumps(manifest))
    (folder / "mcp.json").write_text(json.dumps(servers))
    return folder


class Client:
    def __init__(self, command: list[str | Path], scratch: Path) -> None:
        # Our own Python first, so that `python3` is the same with and without the gateway.
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.log = scratch / "stderr.log"
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                command,
                env={**os.environ, "PATH": path, "PLUGSUP_HOME": str(scratch / "state")},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        hello = {"capabilities": {}, "clientInfo": {"name": "rig", "version": "1"}}
        self.ask("initialize", {"protocolVersion": "2025-11-25", **hello})
        self.process.stdin.write(b'{"jsonrpc":"2.0","method":"notifications/initialized"}\n')
        self.ask("tools/list", {})

    @classmethod
    def of_gateway(cls, arguments: list[str | Path], scratch: Path) -> "Client":
        return cls([sys.executable, "-m", "supervisor", "serve", *arguments], scratch)

    def send(self, id: int, method: str, params: dict) -> None:
        request = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()

    def receive(self) -> dict | None:
        """The next reply, or None at the end."""
        for line in self.process.stdout:
            if "id" in (message := json.loads(line)):
                return message
        return None

    def ask(self, method: str, params: dict) -> dict:
        self.send(0, method, params)
        return self.receive()["result"]

    def close(self) -> None:
        self.process.stdin.close()
        self.process.wait(30)
