"""Prepare a plugin's packages, on the terms that the config has for it."""

import functools
import os
from collections.abc import Sequence

from attrs import evolve, frozen

from supervisor.bundle import Plugin, StdioServer
from supervisor.install.callbacks import UserCallbacks
from supervisor.install.os_errors import explained_os_errors
from supervisor.kernel.servers.variables import with_plain_variables
from supervisor.launch import HostPaths
from supervisor.packages.cache import PackageCache
from supervisor.packages.consent import ScriptConsent
from supervisor.packages.job_runner import JobRunner
from supervisor.packages.preparing import Preparation, PrepareOutcome, wanted_keys
from supervisor.settings import PluginSettings
from supervisor.store import Config, find_host_paths
from supervisor.store.installed import real_state_path
from supervisor.text import printable


@frozen
class PrepareOptions:
    """The options of `plugsup prepare`."""

    update: bool = False
    scripts: bool = False
    first_start: bool = False
    script_network: bool = False


_PLAIN = PrepareOptions()


@explained_os_errors()
def prepare_plugin(
    plugin: Plugin,
    settings: PluginSettings,
    config: Config,
    user: UserCallbacks,
    wishes: PrepareOptions = _PLAIN,
    beside: Plugin | None = None,
) -> list[PrepareOutcome]:
    """Blocks. `beside` is another release of it, whose packages stay whatever comes of this."""
    name, root, online = plugin.name, plugin.root, wishes.script_network
    places = evolve(find_host_paths(config, [root]), workspace=None)
    roots = {entry: path for path, entry in config.key_by_root.items()} | {name: root}

    def tell(news: str) -> None:
        user.tell(printable(f"{name}: {news}"))

    def allows(code: Sequence[str]) -> bool:
        if allowed := wishes.scripts or user.allows(name, code, online):
            user.record(config, "scripts", root, count=len(code), network=online)
        return allowed

    preparation = Preparation(
        plugin,
        _shelf(plugin),
        functools.cache(lambda: JobRunner(places, roots, settings, dict(os.environ), tell)),
        ScriptConsent(allows, online, wishes.first_start),
        is_unconfined=settings.sandbox == "none",
        update=wishes.update,
        wants_scripts=wishes.scripts,
    )
    spared = wanted_keys(beside.root, _servers(beside, settings)) if beside else ()
    outcomes = []
    for outcome in preparation.run(_servers(plugin, settings), spared):
        outcomes.append(outcome)
        user.report(outcome, config.command_handle(root))
        if outcome.state == "prepared":
            facts = {"server": outcome.server, "packages": outcome.packages, "network": online}
            user.record(config, "prepare", root, **facts, first_start=wishes.first_start)
    return outcomes


def lacks_packages(plugin: Plugin, settings: PluginSettings) -> bool:
    """Of those that could be fetched."""
    return not all(map(_shelf(plugin).find, wanted_keys(plugin.root, _servers(plugin, settings))))


def _shelf(plugin: Plugin) -> PackageCache:
    return PackageCache(state := real_state_path(), HostPaths(state).identity(plugin.root))


def _servers(plugin: Plugin, settings: PluginSettings) -> list[StdioServer]:
    declared = (*plugin.servers, *plugin.extensions)
    return [
        with_plain_variables(each, settings) for each in declared if isinstance(each, StdioServer)
    ]
