"""`plugsup list` and `plugsup remove`."""

from typing import Any

import click

from supervisor.cli.config_access import audit_decision
from supervisor.cli.errors import expected_errors
from supervisor.cli.options import config_option, flag, json_option
from supervisor.cli.printing import say, say_json, warn


@click.command("list")
@config_option
@json_option
def list_(config: str | None, as_json: bool) -> None:
    """List your plugins.

    It shows those that are installed, the folders in the config, and the removed plugins whose data
    is kept.
    """
    with expected_errors():
        from supervisor.install.reports import list_inventory
        from supervisor.store import load_config

        inventory = list_inventory(load_config(config))
    if as_json:
        say_json(inventory)
        return
    rows = [(plugin["name"], _summary(plugin)) for plugin in inventory["plugins"]]
    rows += [(name, f"the folder {root}") for name, root in inventory["folders"].items()]
    for plugin in inventory["removed"]:
        rows.append((plugin["name"], f"removed, with its data kept  {plugin['source']}"))
    rows += inventory["damaged"].items()
    for name, text in rows:
        say(f"{name:{max(len(name) for name, _ in rows)}}  {text}")
    if not rows:
        say("No plugins. `plugsup install SOURCE` installs one.")


@click.command()
@click.argument("plugin", metavar="NAME")
@flag("--purge", "Also delete its data, home folder, grants, trusted tools and logins.")
@config_option
@json_option
def remove(plugin: str, purge: bool, config: str | None, as_json: bool) -> int:
    """Uninstall a plugin.

    Its data and grants are kept, and come back if you install it again from the same source.
    """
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
    for problem in left:
        warn(problem)
    return 1 if left else 0


def _summary(plugin: dict[str, Any]) -> str:
    change = f"REFUSED, since {plugin['changed']}" if plugin["changed"] else ""
    commit = (plugin["commit"] or "")[:12]
    parts = plugin["version"], plugin["source"], plugin["ref"], commit, change
    return "  ".join(filter(None, parts))
