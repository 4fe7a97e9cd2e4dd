"""`plugsup init`: write a new plugin."""

import os
import shlex
from pathlib import Path

import click

from supervisor.cli.errors import as_failure
from supervisor.cli.options import flag, json_option
from supervisor.cli.printing import say, say_json
from supervisor.cli.scaffold import FILES, ScaffoldError, write_plugin


@click.command()
@click.argument("folder", metavar="DIR")
@flag("--skill", "Include a skill: instructions for the model.")
@flag("--server", "Include an MCP server with a tool, in Python.")
@flag("--extension", "Include an extension, which hooks into tool calls and the agent loop.")
@json_option
def init(folder: str, as_json: bool, **chosen: bool) -> None:
    """Create a new plugin in DIR, with a test.

    With no option, it has a skill and a server.
    """
    root = Path(os.path.abspath(folder))
    parts = [part for part in FILES if chosen[part]] or ["skill", "server"]
    with as_failure(ScaffoldError):
        name, files = write_plugin(root, parts)
    if as_json:
        say_json({"name": name, "path": str(root), "files": files})
    else:
        say(f"Wrote the plugin {name}: {', '.join(files)}")
        say(f"Test it: python3 {shlex.quote(os.path.join(folder, 'test_plugin.py'))}")
