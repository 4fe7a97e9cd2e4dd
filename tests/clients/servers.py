"""The nine servers that each client is given: rows of the table of `make test-servers`."""

import os
import shlex
from dataclasses import replace

from tests.servers import table
from tests.servers.effects import replied

NAMES = "filesystem everything thinking memory time git fetch playwright github"
SERVERS = {name: table.SERVERS[name] for name in NAMES.split()}
# Claude Code and Codex show the model a structured result in place of its text.
SERVERS["thinking"] = replace(
    SERVERS["thinking"], effect=replied("The thought is counted", "thoughtHistoryLength")
)
# Gemini CLI insists on `scale`, which the server's schema calls required.
SERVERS["playwright"] = replace(
    SERVERS["playwright"],
    calls=SERVERS["playwright"].calls | {"browser_take_screenshot": {"scale": "css"}},
)


def command(server):
    """The server's command, as the user would type it."""
    words = shlex.split(server.line)
    return shlex.join(map(os.path.expanduser, words[words.index("--") + 1 :]))


def variables(server):
    """The variables that the server's README asks for, as options of a client's `mcp add`."""
    words = shlex.split(server.line)
    return " ".join(f"--env {words[at + 1]}" for at, word in enumerate(words) if word == "--env")


def fetch_command(server):
    """A command that puts the server in the cache of npx or uvx, and does not run it."""
    package = f"{server.release.package}@{server.release.version}"
    if command(server).startswith("npx"):
        return f"npx --yes --ignore-scripts --package {package} true"
    return f"uvx --from {package} python -c pass"
