"""What a plugin holds and asks for: the facts that the user accepts it by."""

import shlex
from typing import Any, TypeAlias

import attrs

from supervisor.bundle import Plugin, RemoteServer, StdioServer
from supervisor.packages import describe_preparation
from supervisor.settings import PluginSettings
from supervisor.store.grants import list_grants
from supervisor.store.installed import InstalledPlugin, Release
from supervisor.store.requested import ungranted, unset_variables

JsonReport: TypeAlias = dict[str, Any]


def release_report(release: Release) -> JsonReport:
    return {key: value for key, value in attrs.asdict(release).items() if key != "tree"}


def preview_report(
    plugin: Plugin, installed: InstalledPlugin, settings: PluginSettings, old: Plugin | None
) -> JsonReport:
    """`old` is the release that it would replace."""
    requested = ungranted(plugin, settings)
    before = ungranted(old, settings) if old else []
    return {
        "name": installed.name,
        "source": installed.source,
        **release_report(installed.release),
        "description": plugin.manifest.description,
        "layout": plugin.layout,
        "servers": {each.name: describe_server(each) for each in plugin.servers},
        "extensions": {each.name: describe_server(each) for each in plugin.extensions},
        "skills": [each.name for each in plugin.skills.list()],
        "flows": [each.name for each in plugin.flows],
        "not_run": dict(plugin.not_run),
        "diagnostics": [attrs.asdict(each) for each in plugin.diagnostics],
        "granted": [each[:2] for each in list_grants(settings)],
        "requested": requested,
        "newly_requested": [each for each in requested if each not in before],
        "variables": unset_variables(plugin, settings),
    }


def describe_server(server: StdioServer | RemoteServer) -> str:
    if isinstance(server, RemoteServer):
        return f"connects to {server.url}"
    runs = f"runs {shlex.join([server.command, *server.args])}"
    return f"{note}; {runs}" if (note := describe_preparation(server)) else runs
