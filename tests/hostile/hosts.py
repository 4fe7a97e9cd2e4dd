"""Two ways to run the same plugin folder: as most agents do, and under plugsup."""

import json
import os
import subprocess

from tests.support.client import Client, text_of
from tests.support.workbench import eventually


class BareHost:
    """Each server is a plain child process, restarted when it is next needed."""

    # The seconds for which a hog keeps what it took.
    hold = 1

    def __init__(self, bench, roots):
        self._bench = bench
        self._roots = roots
        self._clients = {}
        self._log = bench.folder / "bare.log"

    def client(self, folder):
        if folder not in self._clients:
            root = self._roots[folder]
            data = self._bench.data(json.loads((root / "plugin.json").read_text())["name"])
            data.mkdir(parents=True, exist_ok=True)
            entry = (root / "mcp.json").read_text()
            for name, path in (("PLUGIN_ROOT", root), ("PLUGIN_DATA", data)):
                entry = entry.replace(f"${{{name}}}", json.dumps(str(path))[1:-1])
            server = json.loads(entry)["mcpServers"]["s"]
            env = {**server.get("env", {}), "PLUGIN_ROOT": root, "PLUGIN_DATA": data}
            command = self._bench.as_account(
                *("env", "-C", server.get("cwd", root), *(f"{k}={v}" for k, v in env.items())),
                *(server["command"], *server.get("args", ())),
                own=[root, data],
            )
            with self._log.open("ab") as log:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                process = self._bench.start(command, **pipes)
            self._clients[folder] = Client(process, self._log, "2025-11-25")
        return self._clients[folder]

    def run(self, folder, code):
        return outcome(self.client(folder).call(code, "run"))

    def names(self, folder):
        return self.client(folder).names()

    def crash(self, folder):
        client = self._clients.pop(folder)
        client.begin("os._exit(1)", "run")
        client.process.wait()

    def log(self, folder):
        self.run(folder, "")
        return self._log.read_bytes()


class SupervisedHost:
    """The same plugins under `plugsup serve`."""

    # Long, so that even on a slow machine plugsup stops a hog before it lets go by itself.
    hold = 30

    def __init__(self, bench, roots, tier):
        self._client = bench.serve(*roots.values(), "--sandbox", tier)

    def run(self, folder, code):
        reply = self._client.call(code, f"{folder}__run")
        return None if "error" in reply else outcome(reply)

    def names(self, folder):
        self.run(folder, "")
        return [name for name in self._client.names() if name.startswith(folder)]

    def crash(self, folder):
        assert self.run(folder, "os._exit(1)") is None

    def log(self, folder):
        marker = os.urandom(8).hex()

        def has_come_through():
            self.run(folder, f"print('\\n{marker}', file=sys.stderr)")
            return marker in self._client.log.read_text()

        eventually(has_come_through)
        return self._client.log.read_bytes()


def outcome(reply):
    return None if reply["result"].get("isError") else text_of(reply)
