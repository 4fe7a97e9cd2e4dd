"""The `rig` fixture: a scriptable extension in a real child, and a host plugin for it to watch."""

import json
import os
import shutil
import signal

import pytest
import trio

from supervisor import HostTool
from tests.support.workbench import SUPPORT, until


class Echo:
    """A plugin in the test's process, for calls that need no server."""

    name = "echo"

    def __init__(self):
        self.calls = []

    def register(self, registry):
        for name in ("echo", "other"):
            registry.add_tool(HostTool(name, "", self.run))

    async def run(self, arguments, meta):
        self.calls.append(arguments)
        return arguments.get("text", "echo")


class ExtensionRig:
    """Makes puppet extensions on a workbench, and drives and inspects them."""

    def __init__(self, bench):
        self.bench = bench
        self.echo = Echo()

    def extension(self, name, wants=(), on=None, tools=("do",), begin=None, servers=(), **settings):
        """Make a plugin with a puppet extension, and return its entry for the config."""
        root = self.bench.plugin(name, servers=dict(servers))
        manifest = json.loads((root / "plugin.json").read_text())
        program = {"command": "python3", "args": ["-S", "${PLUGIN_ROOT}/puppet_extension.py"]}
        manifest["extensions"] = {"dev.plugsup": {"extensions": {"s": program}}}
        (root / "plugin.json").write_text(json.dumps(manifest))
        shutil.copy(SUPPORT / "puppet_extension.py", root)
        wants = wants if isinstance(wants, dict) else {point: {} for point in wants}
        options = {"begin": {"wants": wants, **(begin or {})}, "on": on or {}, "tools": tools}
        return {"options": options, **settings}

    async def run_code(self, kernel, code, plugin="x", **options):
        """Run code in the extension's tool, and return its `text`."""
        result = await kernel.call_tool(f"{plugin}__do", {"code": code}, **options)
        assert not result.is_error, result.text
        return json.loads(result.data["content"][0]["text"])

    async def wait_until_begun(self, kernel):
        """Call the extension until it answers. A short hook_timeout may need several tries."""
        while (await kernel.call_tool("x__do")).is_error:  # noqa: ASYNC110
            await trio.sleep(0.05)

    async def kill(self, kernel, plugin="x"):
        """Kill the extension's process, and return once the kernel has noticed."""

        def child():
            return next(c for c in kernel.status() if (c.plugin, c.kind) == (plugin, "extension"))

        await until(lambda: child().state == "running")
        os.kill(pid := child().pid, signal.SIGKILL)
        await until(lambda: child().pid != pid)

    def received(self, method, plugin="x"):
        return [message["params"] for message in self.bench.received(method, plugin)]

    def diagnostics(self, kernel, plugin="x"):
        return "\n".join(each.message for each in kernel.diagnostics().get(plugin, []))


@pytest.fixture
def rig(bench):
    return ExtensionRig(bench)
