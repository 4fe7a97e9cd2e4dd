"""`plugsup init`."""

import os
import shlex
from pathlib import Path

import click

from supervisor.cli.printing import json_option, say, say_json
from supervisor.cli.scaffold import FILES, ScaffoldError, write_plugin


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--skill", is_flag=True, help="With a skill.")
@click.option("--server", is_flag=True, help="With an MCP server.")
@click.option("--extension", is_flag=True, help="With an extension.")
@json_option
def init(folder: str, as_json: bool, **chosen: bool) -> int:
    """Write a new plugin with a test; by default a skill and a server."""
    root = Path(os.path.abspath(folder))
    parts = [part for part in FILES if chosen[part]] or ["skill", "server"]
    try:
        name, files = write_plugin(root, parts)
    except ScaffoldError as fault:
        raise click.ClickException(str(fault)) from None
    if as_json:
        say_json({"name": name, "path": str(root), "files": files})
    else:
        say(f"Wrote the plugin {name}: {', '.join(files)}")
        say(f"Test it: python3 {shlex.quote(os.path.join(folder, 'test_plugin.py'))}")
    return 0
