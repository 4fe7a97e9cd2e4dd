"""From the options, the config and the disk to the plugins that a kernel is to run."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import get_args

from attrs import evolve, field, frozen
from msgspec.structs import replace

from supervisor.bundle import (
    Diagnostic,
    DiskFileSystem,
    Plugin,
    Rejection,
    RemoteServer,
    load_agent_plugin,
)
from supervisor.kernel import ChildOptions, ConfiguredPlugin, DesiredState
from supervisor.launch import HostPaths, RefusedError, is_bundled
from supervisor.settings import Limits, PluginSettings, Sandbox
from supervisor.store.bundled import bundled_root, expand_presets
from supervisor.store.config import Config, ConfigError, load_config
from supervisor.store.host_paths import find_host_paths
from supervisor.store.installed import real_state_path
from supervisor.store.integrity import TreeVerifier, VerifiedFileSystem
from supervisor.store.list_cache import ListCache, fingerprint_of
from supervisor.store.logins import LoginStore
from supervisor.store.pins import PinFiles
from supervisor.store.requested import ungranted


@frozen
class KernelOptions:
    """The options of a command that runs a kernel."""

    folders: tuple[str, ...] = ()
    config: str | None = None
    data_dir: str | None = None
    sandbox: Sandbox | None = None
    workspace: str | None = None
    # Bundled plugins and presets to turn on, and bundled plugins to leave out.
    bundled: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    # Keep each server's lists on disk, so that its children can start on first use.
    cache_lists: bool = False
    children: ChildOptions = field(factory=ChildOptions)
    # Paths that no write grant may cover, such as our socket.
    private: tuple[str, ...] = ()


def read_desired_state(setup: KernelOptions) -> tuple[DesiredState, Limits, dict[str, Diagnostic]]:
    """The diagnostics are of entries that name nothing to run. Blocks, and raises ConfigError."""
    if setup.sandbox not in (None, *get_args(Sandbox)):
        tiers = ", ".join(get_args(Sandbox))
        raise ConfigError(f"sandbox must be one of {tiers}, not {setup.sandbox!r}")
    config = load_config(setup.config)
    setup = evolve(setup, folders=tuple(map(config.resolve_folder, setup.folders)))
    places = find_host_paths(config, setup.folders, setup.data_dir, setup.workspace)
    vital = (*places.protected, *setup.private)
    workspace = places.workspace if setup.children.single_workspace else None
    places = evolve(places, protected=vital, workspace=workspace)
    gates = [root for root, each in config.settings_by_root.items() if each.gate]
    members: dict[str, ConfiguredPlugin] = {}
    rejected: dict[str, Diagnostic] = {}
    for root in _roots(setup, config, gates):
        verify = TreeVerifier(config.installed[root]).verify if root in config.installed else None
        plugin = load_verified(root, config)
        if isinstance(plugin, Rejection):
            rejected[root] = Diagnostic(plugin.section, plugin.rule, plugin.origin, plugin.message)
        elif plugin.name in members:
            message = f"the plugin at {members[plugin.name].plugin.root} has this name. Rename one"
            rejected[root] = Diagnostic("5.5", "name-taken", "plugin.json", message)
        else:
            settings = config.settings_for(root)
            settings = evolve(settings, sandbox=setup.sandbox or settings.sandbox)
            member = _member(plugin, settings, config, places, setup.cache_lists)
            members[plugin.name] = replace(member, verify=verify)
    _check_seams(members.values())
    by_root = {member.plugin.root: member.plugin for member in members.values()}
    missing = [
        by_root[root].name if root in by_root else config.key_by_root[root]
        for root in gates
        if root not in by_root or not by_root[root].has_all_extensions
    ]
    missing += [key for key, each in config.uninstalled.items() if each.gate]
    lineup = DesiredState(
        [*members.values()], rejected, places, config.restart, config.gateway, missing
    )
    return lineup, config.limits, dict(_stale(config, bool(setup.folders)))


def load_verified(root: str, config: Config) -> Plugin | Rejection:
    """Skills and flows are served without a launch, so an installed tree is checked here too."""
    files = DiskFileSystem()
    try:
        if installed := config.installed.get(root):
            TreeVerifier(installed).verify()
            files = VerifiedFileSystem(installed)
        elif HostPaths(real_state_path()).identity(root) != root:
            raise RefusedError("it is not the release that is installed. See `plugsup list`")
    except RefusedError as refused:
        return Rejection("4.1", "tree-changed", os.path.basename(root), str(refused))
    return load_agent_plugin(files, root, limits=config.load_limits)


def _stale(config: Config, only_gates: bool) -> Iterator[tuple[str, Diagnostic]]:
    """The entries and records that name nothing to run, unless `remove` left them so."""
    sources = {each.name: each.source for each in config.installed.values()}
    found = {} if only_gates else dict(config.damaged)
    for key, entry in config.uninstalled.items():
        if entry.gate:
            found[key] = "it is a gate, but is not installed, so every call is refused. Install it"
        elif only_gates or key in found:
            continue
        elif key in sources and sources[key] not in config.sources.values():
            found[key] = f"its entry is ignored, since it belongs to {config.sources[key]}. "
            found[key] += f"To hand it over, set source = {json.dumps(sources[key])} in it"
        elif key not in config.sources:
            found[key] = "no plugin of this name is installed. Install it, or give its entry a path"
    for name, message in found.items():
        yield name, Diagnostic("7.2.2", "not-installed", "config.toml", message)


def _roots(setup: KernelOptions, config: Config, gates: list[str]) -> list[str]:
    """The bundled come first and the installed last, so that no stranger takes a name.

    No gate is left out.
    """
    try:
        bundled = list(map(bundled_root, expand_presets((*config.bundled, *setup.bundled))))
    except ValueError as fault:
        raise ConfigError(str(fault)) from None
    chosen = list(map(os.path.realpath, setup.folders)) or list(config.settings_by_root)
    left_out = set(map(bundled_root, setup.without)) - set(gates)
    roots = [root for root in dict.fromkeys((*bundled, *chosen, *gates)) if root not in left_out]
    return sorted(roots, key=lambda root: (not is_bundled(root), root in config.installed))


def _check_seams(members: Iterable[ConfiguredPlugin]) -> None:
    claimants: dict[str, str] = {}
    for member in members:
        for power in (each for each in member.settings.powers if each.startswith("seam:")):
            name = member.plugin.name
            if (other := claimants.setdefault(power, name)) != name:
                raise ConfigError(f"{other} and {name} both claim {power}. Leave one of them out")


def _member(
    plugin: Plugin, settings: PluginSettings, config: Config, places: HostPaths, cache_lists: bool
) -> ConfiguredPlugin:
    state, identity = places.state, places.identity(plugin.root)
    path, handle = config.storage_key(plugin.root), config.command_handle(plugin.root)
    if plugin.root in config.installed and settings.sandbox == "none":
        # Unconfined, Python would write into the tree, and the next launch be refused.
        settings = evolve(settings, env={"PYTHONDONTWRITEBYTECODE": "1", **settings.env})
    pins, logins = PinFiles(state, path), LoginStore(state, path)
    member = ConfiguredPlugin(
        plugin=plugin,
        settings=settings,
        pins=pins,
        cli_name=handle,
        identity=identity,
        logins=logins,
    )
    member = replace(
        member, config_diagnostics=tuple(_mismatches(member)), is_bundled=is_bundled(plugin.root)
    )
    if not cache_lists:
        return member
    fingerprint = fingerprint_of(plugin.root, settings)
    return replace(member, fingerprint=fingerprint, cache=ListCache(state, identity, fingerprint))


def _mismatches(member: ConfiguredPlugin) -> Iterator[Diagnostic]:
    """Where the plugin and its entry in the config do not meet."""
    if asked := ungranted(member.plugin, member.settings):
        shown = ", ".join(f"{key} {entry}" for key, entry in asked[:3]) + ", ..." * (len(asked) > 3)
        message = f"it asks for {shown}. To decide: plugsup grant {member.cli_name} --requested"
        yield Diagnostic("8.1", "permissions-ungranted", "plugin.json", message)
    if member.settings.gate and not member.plugin.has_all_extensions:
        message = "it is a gate, but an extension of it is missing, so every call is refused"
        yield Diagnostic("7.2.2", "extension-failed", "config.toml", message)
    remote = {each.name for each in member.plugin.servers if isinstance(each, RemoteServer)}
    for name in member.settings.headers.keys() - remote:
        message = f"`headers` names {name!r}, which is none of its remote servers"
        yield Diagnostic("7.2.2", "headers-unmatched", "config.toml", message)
