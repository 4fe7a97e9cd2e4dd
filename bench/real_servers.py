"""Measure what a client waits for with eight published servers: bare, and by `connect --start`."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time

import psutil

from bench.calls import medians
from bench.clients import Stdio, WrongReplyError
from bench.peers import CACHE
from bench.testbed import PATH, Testbed

PART, BARE, OURS = "real-servers", "bare", "plugsup connect --start"
HOME = CACHE / PART
REFERENCE = "@modelcontextprotocol/server-"
# For each server its runner, its package and its arguments.
SERVERS = {
    "filesystem": ("npx", f"{REFERENCE}filesystem@2026.8.31", str(HOME / "files")),
    "everything": ("npx", f"{REFERENCE}everything@2026.8.31"),
    "thinking": ("npx", f"{REFERENCE}sequential-thinking@2026.8.31"),
    "memory": ("npx", f"{REFERENCE}memory@2026.8.31"),
    "playwright": ("npx", "@playwright/mcp@0.0.86"),
    "time": ("uvx", "mcp-server-time@2026.10.19"),
    "git": ("uvx", "mcp-server-git@2026.10.19"),
    "fetch": ("uvx", "mcp-server-fetch@2026.10.24"),
}
PLUGSUP = sys.executable, "-m", "supervisor"
FOLDERS = {
    "HOME": str(HOME),
    "PLUGSUP_HOME": str(HOME / "plugsup"),
    "npm_config_cache": str(HOME / "npm"),
    "UV_CACHE_DIR": str(HOME / "uv"),
}
OFFLINE = {"npm_config_offline": "true", "npm_config_yes": "true", "UV_OFFLINE": "1"}
# Memory is read this long after the list, so that whatever starts in the background counts.
SETTLE_SECONDS = 2


def install() -> str | None:
    """Fetch the packages for both ways, and run none. Return why that fails, or None."""
    if missing := [name for name in ("npx", "uvx") if not shutil.which(name, path=PATH)]:
        return f"it needs {', '.join(missing)}"
    if (done := HOME / "installed").exists() and done.read_text() == json.dumps(SERVERS):
        return None
    print(f"Installing {len(SERVERS)} servers in {HOME}", file=sys.stderr)
    (HOME / "files").mkdir(parents=True, exist_ok=True)
    # The user's own home stays, for the settings that lead to the registries.
    env = os.environ | FOLDERS | {"PATH": PATH, "HOME": os.path.expanduser("~")}
    for name, (runner, package, *_) in SERVERS.items():
        fetch = ["npx", "--yes", "--ignore-scripts", "--package", package, "true"]
        if runner == "uvx":
            fetch = ["uvx", "--from", package, "python", "-c", "pass"]
        for command in (fetch, _add_command(name, "--no-trial")):
            process = subprocess.run(command, cwd=HOME / "files", env=env, capture_output=True)
            if process.returncode:
                return f"`{shlex.join(command)}` failed: {process.stderr[-200:].decode()!r}"
    done.write_text(json.dumps(SERVERS))
    return None


def _add_command(name: str, *options: str) -> list[str]:
    return [*PLUGSUP, "add", name, "--grant", "--yes", *options, "--", *SERVERS[name]]


def measure_real_servers(rounds: int) -> dict[str, dict[str, float]]:
    """The time to the first list of tools, which must be complete, and the memory then."""
    samples = {way: {"seconds": [], "mib": [], "tools": []} for way in (BARE, OURS)}
    for name in SERVERS:
        # Its trial fills the list cache, as that of `setup` does.
        with Testbed() as testbed:
            testbed.spawn(*_add_command(name), **FOLDERS).communicate()
    # The first round only warms the system's caches.
    for _ in range(1 + rounds):
        expected = _sample_bare(samples[BARE])
        if missing := expected - _sample_ours(samples[OURS]):
            raise WrongReplyError(f"the first list lacks {', '.join(sorted(missing))}")
    return {
        way: medians({key: values[1:] for key, values in figures.items()})
        for way, figures in samples.items()
    }


def _sample_bare(samples: dict[str, list]) -> set[str]:
    with Testbed() as testbed:
        clients = {
            name: Stdio(testbed.spawn(*command, **FOLDERS, **OFFLINE))
            for name, command in SERVERS.items()
        }
        tools = {
            f"{name}__{tool}"
            for name, client in clients.items()
            for tool in client.initialize().tools()
        }
        samples["seconds"].append(time.perf_counter() - testbed.began)
        time.sleep(SETTLE_SECONDS)
        samples["mib"].append(_mib(testbed.process_tree()))
    samples["tools"].append(len(tools))
    return tools


def _sample_ours(samples: dict[str, list]) -> set[str]:
    with Testbed() as testbed:

        def plugsup(*arguments: str) -> subprocess.Popen:
            return testbed.spawn(*PLUGSUP, *arguments, **FOLDERS)

        bridge = plugsup("connect", "--start")
        try:
            tools = set(Stdio(bridge).initialize().tools())
            samples["seconds"].append(time.perf_counter() - testbed.began)
            time.sleep(SETTLE_SECONDS)
            status = json.loads(plugsup("status", "--json").communicate()[0])
            daemon = psutil.Process(status["daemon"]["pid"])
            tree = {*testbed.process_tree(), daemon, *daemon.children(recursive=True)}
            samples["mib"].append(_mib(list(tree)))
        finally:
            # The bridge goes first, or it would start another daemon.
            testbed.stop()
            plugsup("stop").communicate()
    samples["tools"].append(len(tools))
    return tools


def _mib(processes: list[psutil.Process]) -> float:
    return sum(process.memory_full_info().pss for process in processes) / 2**20
