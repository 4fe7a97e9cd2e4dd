"""`open_kernel`: read the config, load the plugins and run the kernel."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import get_args

from attrs import evolve

from supervisor.bundle import Diagnostic, DiskFileSystem, Rejection, RemoteServer, load_agent_plugin
from supervisor.kernel import (
    Caller,
    ChildStatus,
    Event,
    Kernel,
    Member,
    PluginSettings,
    Progress,
    Records,
    Tool,
    ToolResult,
)
from supervisor.launch import Sandbox
from supervisor.store import (
    AuditLog,
    Config,
    ConfigError,
    PathLike,
    PinFiles,
    SecretStore,
    default_config_path,
    find_places,
    load_config,
    ungranted,
)

__all__ = [
    "Caller",
    "ChildStatus",
    "ConfigError",
    "Event",
    "Kernel",
    "Progress",
    "Tool",
    "ToolResult",
    "open_kernel",
]


def open_kernel(
    *plugins: PathLike,
    config: PathLike | None = None,
    data_dir: PathLike | None = None,
    sandbox: Sandbox | None = None,
    workspace: PathLike | None = None,
) -> AbstractAsyncContextManager[Kernel]:
    """Run the plugins in these folders, or else the configured ones, for an `async with` in trio.

    A plugin that does not load is left out, and listed by `Kernel.diagnostics` under its folder.
    """
    return assemble(plugins, load_config(config), data_dir, sandbox, workspace).running()


def assemble(
    folders: Sequence[PathLike],
    config: Config,
    data_dir: PathLike | None,
    sandbox: Sandbox | None,
    workspace: PathLike | None,
) -> Kernel:
    if sandbox not in (None, *get_args(Sandbox)):
        raise ConfigError(f"sandbox must be one of {', '.join(get_args(Sandbox))}, not {sandbox!r}")
    places, configured = find_places(config, folders, data_dir, workspace), config.by_path
    members: dict[str, Member] = {}
    rejected: dict[str, Diagnostic] = {}
    for root in list(dict.fromkeys(map(os.path.realpath, folders))) or list(configured):
        plugin = load_agent_plugin(DiskFileSystem(), root, limits=config.load_limits)
        if isinstance(plugin, Rejection):
            rejected[root] = Diagnostic(plugin.section, plugin.rule, plugin.origin, plugin.message)
        elif plugin.name in members:
            message = f"the plugin at {members[plugin.name].plugin.root} has this name. Rename one"
            rejected[root] = Diagnostic("5.5", "name-taken", "plugin.json", message)
        else:
            settings = configured.get(root, PluginSettings())
            settings = evolve(settings, sandbox=sandbox or settings.sandbox)
            pins = PinFiles(places.state, config.as_written(root))
            members[plugin.name] = Member(plugin, settings, pins, handle_of(root, config))
    audit = AuditLog(places.state, config.limits.audit_bytes, config.limits.audit_files)
    records = Records(audit, SecretStore(places.state, os.environ).find)
    kernel = Kernel([*members.values()], rejected, places, config.restart, config.limits, records)
    audit.on_fault = lambda text: kernel.events.emit("notice", message=text)
    for name, member in members.items():
        for diagnostic in _mismatches(member):
            kernel.events.diagnose(name, "", diagnostic)
    return kernel


def handle_of(root: str, config: Config) -> str:
    """The words that name a plugin to `grant` and `trust`."""
    name = config.names.get(root, "")
    words = [name if name[:1].isalnum() and "/" not in name else root]
    return shlex.join(words + ["--config", config.file] * (config.file != default_config_path()))


def _mismatches(member: Member) -> Iterator[Diagnostic]:
    """Where the plugin and its entry in the config do not meet."""
    if asked := ungranted(member.plugin, member.settings):
        shown = ", ".join(f"{key} {entry}" for key, entry in asked[:3]) + ", ..." * (len(asked) > 3)
        message = f"it asks for {shown}. To decide: plugsup grant {member.handle} --requested"
        yield Diagnostic("8.1", "permissions-ungranted", "plugin.json", message)
    remote = {each.name for each in member.plugin.servers if isinstance(each, RemoteServer)}
    for name in member.settings.headers.keys() - remote:
        message = f"`headers` names {name!r}, which is none of its remote servers"
        yield Diagnostic("7.2.2", "headers-unmatched", "config.toml", message)
