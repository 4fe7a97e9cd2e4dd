"""Describe plugins as JSON objects: what `--json` prints, and what the text is made from."""

import shlex
from typing import Any, TypeAlias

from msgspec import to_builtins

from supervisor.bundle import Plugin, RemoteServer, StdioServer
from supervisor.packages import describe_preparation
from supervisor.settings import PluginSettings
from supervisor.store import Config, find_host_paths
from supervisor.store.grants import list_grants
from supervisor.store.installed import InstalledPlugin, Release, current_install, read_records
from supervisor.store.integrity import describe_tree_change
from supervisor.store.requested import ungranted, unset_variables

JsonReport: TypeAlias = dict[str, Any]


def release_report(release: Release) -> JsonReport:
    return {key: value for key, value in to_builtins(release).items() if key != "tree"}


def preview_report(
    plugin: Plugin, installed: InstalledPlugin, settings: PluginSettings, old: Plugin | None
) -> JsonReport:
    """Describe what a plugin holds and asks for. `old` is the release that it would replace."""
    requested = ungranted(plugin, settings)
    before = ungranted(old, settings) if old else []
    return {
        "name": installed.name,
        "source": installed.source,
        **release_report(installed.release),
        "description": plugin.manifest.description,
        "layout": plugin.layout,
        "servers": {server.name: describe_server(server) for server in plugin.servers},
        "extensions": {server.name: describe_server(server) for server in plugin.extensions},
        "skills": [skill.name for skill in plugin.skills.list()],
        "flows": [flow.name for flow in plugin.flows],
        "not_run": dict(plugin.not_run),
        "diagnostics": to_builtins(plugin.diagnostics),
        "granted": [(grant.key, grant.entry) for grant in list_grants(settings)],
        "requested": requested,
        "newly_requested": [request for request in requested if request not in before],
        "variables": unset_variables(plugin, settings),
    }


def describe_server(server: StdioServer | RemoteServer) -> str:
    if isinstance(server, RemoteServer):
        return f"connects to {server.url}"
    runs = f"runs {shlex.join([server.command, *server.args])}"
    return f"{note}; {runs}" if (note := describe_preparation(server)) else runs


def list_inventory(config: Config) -> JsonReport:
    """Describe the installed plugins, the configured folders, and what removed plugins left."""
    records, damaged = read_records()
    plugins = [
        {
            "name": installed.name,
            "source": installed.source,
            **release_report(installed.release),
            "path": installed.root,
            "data": find_host_paths(config).data_path(installed.name, installed.root),
            "changed": describe_tree_change(installed),
            "previous": release_report(record.previous) if record.previous else None,
        }
        for record in records.values()
        if (installed := current_install(record))
    ]
    keys = config.key_by_root
    folders = {key: root for root, key in keys.items() if root not in config.installed}
    removed = [{"name": r.name, "source": source} for r in records.values() for source in r.kept]
    off = [root for root, entry in config.settings_by_root.items() if not entry.enabled]
    disabled = [
        config.installed[root].name if root in config.installed else keys[root] for root in off
    ]
    return {
        "plugins": plugins,
        "folders": folders,
        "removed": removed,
        "damaged": damaged,
        "disabled": disabled,
    }
