"""`plugsup init`: write a new plugin from `templates`, without loading or running it."""

import json
import os
import re
import shlex
import unicodedata
from pathlib import Path

import click

from supervisor.bundle.extensions import NAMESPACE
from supervisor.bundle.manifest import SCHEMA
from supervisor.cli.options import flag
from supervisor.cli.terminal import json_option, say, say_json

TEMPLATES = Path(__file__).with_name("templates")
# Each part's files, with their templates.
FILES = {
    "skill": {"skills/@name@/SKILL.md": "SKILL.md"},
    "server": {"mcp.json": "mcp.json", "server.py": "server.py"},
    "extension": {f"{NAMESPACE}/main.py": "extension.py"},
}
COMMON_FILES = {"README.md": "README.md", "test_plugin.py": "test_plugin.py"}
# A longer name would have the names of its tools shortened.
MAX_NAME = 32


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
    name = _name_for(root.name)
    files = {"plugin.json": _manifest(name, parts)}
    for group in (*(FILES[part] for part in parts), COMMON_FILES):
        for path, template in group.items():
            files[path.replace("@name@", name)] = _render(template, name, parts)
    _write(root, files)
    if as_json:
        say_json({"name": name, "path": str(root), "files": list(files)})
    else:
        say(f"Wrote the plugin {name}: {', '.join(files)}")
        say(f"Test it: python3 {shlex.quote(os.path.join(folder, 'test_plugin.py'))}")


def _name_for(folder: str) -> str:
    """Make a name from the folder's that suits a plugin, a skill and a tool's prefix alike."""
    letters = unicodedata.normalize("NFKD", folder.casefold())
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    if name := "-".join(re.findall("[a-z0-9]+", plain))[:MAX_NAME].rstrip("-"):
        return name
    raise click.ClickException(
        f"the plugin is named after its folder, and {folder!r} has none of a-z and 0-9. "
        "Choose another folder; you can rename it afterwards"
    )


def _manifest(name: str, parts: list[str]) -> str:
    manifest: dict[str, object] = {"$schema": SCHEMA, "name": name, "version": "0.1.0"}
    manifest["description"] = "Say here what this plugin does."
    if "extension" in parts:
        main = {"command": "python3", "args": [f"${{PLUGIN_ROOT}}/{NAMESPACE}/main.py"]}
        ours = {"extensions": {"main": main}, "permissions": {"powers": ["calls", "context"]}}
        manifest["extensions"] = {NAMESPACE: ours}
    return json.dumps(manifest, indent=2) + "\n"


def _render(template: str, name: str, parts: list[str]) -> str:
    """Fill in a template. The lines between `@if PART` and `@end` are kept only with that part."""
    text = (TEMPLATES / f"{template}.tmpl").read_text(encoding="utf-8").replace("@name@", name)
    block = re.compile(r"(?ms)^@if (?P<part>\w+)\n(?P<lines>.*?)^@end\n")
    return block.sub(lambda match: match["lines"] if match["part"] in parts else "", text)


def _write(root: Path, files: dict[str, str]) -> None:
    """Check every path before writing any, so that a refusal leaves no half of a plugin."""
    for path in files:
        for step in (root / path, *(root / path).parents):
            is_free = step != root / path and step.is_dir()
            if not is_free and os.path.lexists(step):
                raise click.ClickException(
                    f"{step} exists, so nothing was written. Move it, or choose another folder"
                )
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        with open(root / path, "x", encoding="utf-8") as file:
            file.write(text)
