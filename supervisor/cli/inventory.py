"""`plugsup list` and `remove`."""

from typing import Any

import click

from supervisor.cli.options import audit_decision, config_option, expected_errors
from supervisor.cli.printing import json_option, say, say_json, warn


@click.command("list")
@config_option
@json_option
def list_(config: str | None, as_json: bool) -> int:
    """Show the installed plugins, the configured folders, and what removed plugins left."""
    with expected_errors():
        from supervisor.install.reports import list_inventory
        from supervisor.store import load_config

        found = list_inventory(load_config(config))
    if as_json:
        say_json(found)
        return 0
    rows = [(each["name"], _summary(each)) for each in found["plugins"]]
    rows += [(name, f"the folder {root}") for name, root in found["folders"].items()]
    rows += [(e["name"], f"removed, with its data kept  {e['source']}") for e in found["removed"]]
    rows += found["damaged"].items()
    for name, text in rows:
        say(f"{name:{max(len(name) for name, _ in rows)}}  {text}")
    if not rows:
        say("No plugins. `plugsup install SOURCE` installs one.")
    return 0


@click.command()
@click.argument("plugin", metavar="NAME")
@click.option("--purge", is_flag=True, help="Also its data, home, grants, pins and logins.")
@config_option
@json_option
def remove(plugin: str, purge: bool, config: str | None, as_json: bool) -> int:
    """Uninstall a plugin. Its data comes back if you install it from the same source."""
    with expected_errors():
        from supervisor.install import changes
        from supervisor.store import load_config

        settings = load_config(config)
        left = changes.uninstall(plugin, purge, settings)
    audit_decision(settings, "remove", settings.resolve_folder(plugin), purge=purge)
    if as_json:
        say_json({"name": plugin, "purged": purge, "left": left})
    else:
        kept = f"Its data and grants are kept; `plugsup remove {plugin} --purge` deletes them."
        say(f"{plugin} is removed" + (", with its data." if purge else f". {kept}"))
        say("A running daemon drops it at `plugsup reload`.")
    for each in left:
        warn(each)
    return int(bool(left))


def _summary(facts: dict[str, Any]) -> str:
    change = facts["changed"] and f"REFUSED, since {facts['changed']}"
    parts = facts["version"], facts["source"], facts["ref"], (facts["commit"] or "")[:12], change
    return "  ".join(filter(None, parts))
