"""`plugsup list` and `remove`."""

from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.choosing import config_option, expecting_faults, record
from supervisor.cli.printing import complain, json_option, say, say_json

if TYPE_CHECKING:
    from supervisor.store import Config
    from supervisor.store.installed import Installed, Record


@click.command("list")
@config_option
@json_option
def list_(config: str | None, as_json: bool) -> int:
    """Show the installed plugins, the configured folders, and what removed plugins left."""
    with expecting_faults():
        from supervisor.store import load_config
        from supervisor.store.installed import current_of, read_records

        settings, (records, damaged) = load_config(config), read_records()
    plugins = [
        _facts(installed, each, settings)
        for each in records.values()
        if (installed := current_of(each))
    ]
    folders = {key: root for root, key in settings.names.items() if root not in settings.installed}
    removed = [{"name": each.name, "source": s} for each in records.values() for s in each.kept]
    if as_json:
        say_json({"plugins": plugins, "folders": folders, "removed": removed, "damaged": damaged})
        return 0
    rows = [(each["name"], _summary(each)) for each in plugins]
    rows += [(name, f"the folder {root}") for name, root in folders.items()]
    rows += [(each["name"], f"removed, with its data kept  {each['source']}") for each in removed]
    rows += damaged.items()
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
    with expecting_faults():
        from supervisor.install import ledger
        from supervisor.store import load_config

        settings = load_config(config)
        root = settings.folder_of(plugin)
        if root in settings.installed and settings.settings_for(root).gate:
            remedy = f"First run `plugsup revoke {settings.handle_of(root)} --gate`"
            raise click.ClickException(f"it is a gate: without it, every call is refused. {remedy}")
        if root not in settings.installed and plugin in settings.plugins:
            remedy = f"Take [plugins.{plugin}] out of {settings.file}"
            raise click.ClickException(f"{plugin} is configured, and not installed. {remedy}")
        left = ledger.uninstall(plugin, purge, settings)
    record(settings, "remove", root, purge=purge)
    if as_json:
        say_json({"name": plugin, "purged": purge, "left": left})
    else:
        kept = f"Its data and grants are kept; `plugsup remove {plugin} --purge` deletes them."
        say(f"{plugin} is removed" + (", with its data." if purge else f". {kept}"))
        say("A running daemon drops it at `plugsup reload`.")
    for each in left:
        complain(each)
    return int(bool(left))


def _facts(installed: "Installed", found: "Record", config: "Config") -> dict[str, Any]:
    from supervisor.cli.offer import release_facts
    from supervisor.store import find_places
    from supervisor.store.seal import change_in

    return {
        "name": installed.name,
        "source": installed.source,
        **release_facts(installed.release),
        "path": installed.root,
        "data": find_places(config).data_path(installed.name, installed.root),
        "changed": change_in(installed),
        "previous": found.previous and release_facts(found.previous),
    }


def _summary(facts: dict[str, Any]) -> str:
    change = facts["changed"] and f"REFUSED, since {facts['changed']}"
    parts = facts["version"], facts["source"], facts["ref"], (facts["commit"] or "")[:12], change
    return "  ".join(filter(None, parts))
