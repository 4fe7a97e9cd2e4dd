"""Find the plugins that a command means in the config, and audit the user's decisions on them."""

import os
from typing import TYPE_CHECKING

import click

from supervisor.cli.errors import expected_errors
from supervisor.cli.terminal import warn

if TYPE_CHECKING:
    from supervisor.store import Config


def find_plugin_root(plugin: str, config: "Config") -> str:
    """The folder of a config entry, or else of an installed plugin, a path or a bundled plugin."""
    from supervisor.store.bundled import bundled_root, find_bundled

    bundled = find_bundled(plugin)
    if bundled and (root := config.resolve_folder(plugin)) != plugin:
        return root  # The user's own server, whichever has the entry of that name.
    if plugin in config.plugins and "/" not in plugin:
        return os.path.realpath(config.plugins[plugin].path or "")
    if (root := config.resolve_folder(plugin)) != plugin:
        return root
    if plugin in config.damaged:
        raise click.ClickException(config.damaged[plugin])
    if os.path.isdir(plugin) or os.path.realpath(plugin) in config.key_by_root:
        return os.path.realpath(plugin)
    if bundled:
        return bundled_root(bundled)
    if plugin in config.uninstalled:
        raise click.ClickException(f"{plugin} is not installed, and its entry has no path")
    raise click.ClickException(f"{plugin} is neither an entry of {config.file} nor a folder")


def folders_and_config(
    folders: tuple[str, ...], config_file: str | None
) -> tuple[tuple[str, ...], "Config"]:
    """The folders named, or else the configured ones, and the config. Fails if there are none."""
    with expected_errors():
        from supervisor.store import load_config

        config = load_config(config_file)
    if not (folders or config.plugins):
        remedy = f"Name a plugin's folder, run `plugsup install`, or list some in {config.file}"
        raise click.ClickException(f"no plugins. {next(iter(config.damaged.values()), remedy)}")
    return folders or tuple(config.settings_by_root), config


def audit_decision(config: "Config", event: str, root: str, **fields: object) -> None:
    """Put a decision of the user's, about the plugin at `root`, in the audit log."""
    from supervisor.store import AuditLog, state_path

    audit = AuditLog(state_path(), config.limits.audit_bytes, config.limits.audit_files)
    audit.on_error = warn
    audit(event, config.key_by_root.get(root, os.path.basename(root)), root=root, **fields)
    audit.close()


def warn_if_turned_on(root: str, before: "Config", after: "Config") -> None:
    """Say so if a bundled plugin has gained an entry, since any entry turns it on."""
    from supervisor.layout import is_bundled
    from supervisor.store.bundled import expand_presets

    name = os.path.basename(root)
    was_on = root in before.key_by_root or name in expand_presets(before.bundled)
    if is_bundled(root) and not was_on and after.settings_for(root).enabled:
        undo = f"plugsup set {after.cli_name(root)} enabled=false"
        warn(f"the bundled plugin {name} is now on for all your agents. To turn it off: {undo}")
