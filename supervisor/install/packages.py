"""Fetch the packages of a plugin's npx and uvx servers, within the plugin's settings."""

import functools
import os
from collections.abc import Callable, Sequence

from msgspec import Struct

from supervisor.bundle import Plugin, StdioServer
from supervisor.install.os_errors import explained_os_errors
from supervisor.kernel import with_plain_variables
from supervisor.layout import HostPaths
from supervisor.packages.cache import PackageCache
from supervisor.packages.consent import ScriptConsent
from supervisor.packages.job_runner import JobRunner
from supervisor.packages.preparing import Preparation, PrepareOutcome, wanted_keys
from supervisor.settings import PluginSettings
from supervisor.store import Config, find_host_paths
from supervisor.store.installed import real_state_path
from supervisor.text import printable


class UserCallbacks(Struct, frozen=True):
    """How an install reaches the user.

    on_progress     takes a line to show
    allows_scripts  takes a plugin's name, its install scripts or builds, and whether they would
                    have the network; returns whether they may run
    on_prepared     takes one server's outcome, and the words that name its plugin to a command
    audit           takes the config, an event, the plugin's root and further fields to log
    """

    on_progress: Callable[[str], None]
    allows_scripts: Callable[[str, Sequence[str], bool], bool]
    on_prepared: Callable[[PrepareOutcome, str], None]
    audit: Callable[..., None]


class PrepareOptions(Struct, frozen=True):
    """The options of `plugsup prepare`."""

    update: bool = False
    scripts: bool = False
    first_start: bool = False
    script_network: bool = False


_DEFAULT_OPTIONS = PrepareOptions()


@explained_os_errors()
def prepare_plugin(
    plugin: Plugin,
    settings: PluginSettings,
    config: Config,
    user: UserCallbacks,
    options: PrepareOptions = _DEFAULT_OPTIONS,
    previous: Plugin | None = None,
) -> list[PrepareOutcome]:
    """Fetch the plugin's packages, blocking, and return each server's outcome.

    The packages of `previous`, the release that this one is to replace, stay whatever the outcome.
    """
    name, root, online = plugin.name, plugin.root, options.script_network
    paths = find_host_paths(config, [root]).for_workspace(None)
    roots = {entry: path for path, entry in config.key_by_root.items()} | {name: root}

    def on_progress(line: str) -> None:
        user.on_progress(printable(f"{name}: {line}"))

    def allows(code: Sequence[str]) -> bool:
        if allowed := options.scripts or user.allows_scripts(name, code, online):
            user.audit(config, "scripts", root, count=len(code), network=online)
        return allowed

    preparation = Preparation(
        plugin,
        _package_cache(plugin),
        functools.cache(lambda: JobRunner(paths, roots, settings, dict(os.environ), on_progress)),
        ScriptConsent(allows, online=online, first_start=options.first_start),
        is_unconfined=settings.is_unconfined,
        update=options.update,
        wants_scripts=options.scripts,
    )
    spared = wanted_keys(previous.root, _stdio_servers(previous, settings)) if previous else ()
    outcomes = []
    for outcome in preparation.run(_stdio_servers(plugin, settings), spared):
        outcomes.append(outcome)
        user.on_prepared(outcome, config.cli_name(root))
        if outcome.state == "prepared":
            fields = {"server": outcome.server, "packages": outcome.packages, "network": online}
            user.audit(config, "prepare", root, **fields, first_start=options.first_start)
    return outcomes


def lacks_packages(plugin: Plugin, settings: PluginSettings) -> bool:
    """Whether any package that could be fetched for the plugin has not been."""
    keys = wanted_keys(plugin.root, _stdio_servers(plugin, settings))
    return not all(map(_package_cache(plugin).find, keys))


def _package_cache(plugin: Plugin) -> PackageCache:
    return PackageCache(state := real_state_path(), HostPaths(state).identity(plugin.root))


def _stdio_servers(plugin: Plugin, settings: PluginSettings) -> list[StdioServer]:
    servers = [s for s in (*plugin.servers, *plugin.extensions) if isinstance(s, StdioServer)]
    return [with_plain_variables(server, settings) for server in servers]
