"""`open_kernel`: read the config, load the plugins and run the kernel."""

import os
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from typing import TypeAlias, get_args

from attrs import evolve

from supervisor.bundle import (
    Diagnostic,
    DiskFileSystem,
    Plugin,
    Rejection,
    load_agent_plugin,
)
from supervisor.kernel import (
    Caller,
    ChildStatus,
    Event,
    Kernel,
    PluginSettings,
    Progress,
    Tool,
    ToolResult,
)
from supervisor.launch import Sandbox
from supervisor.store import Config, ConfigError, default_config_path, find_places, read_config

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

PathLike: TypeAlias = str | os.PathLike[str]


def open_kernel(
    *plugins: PathLike,
    config: PathLike | None = None,
    data_dir: PathLike | None = None,
    sandbox: Sandbox | None = None,
) -> AbstractAsyncContextManager[Kernel]:
    """Run the plugins in these folders, or else the configured ones, for an `async with` in trio.

    A plugin that does not load is left out, and listed by `Kernel.diagnostics` under its folder.
    """
    return assemble(plugins, load_config(config), data_dir, sandbox).running()


def load_config(path: PathLike | None) -> Config:
    if path is not None:
        return read_config(path)
    return read_config(default) if os.path.lexists(default := default_config_path()) else Config()


def assemble(
    folders: Iterable[PathLike], config: Config, data_dir: PathLike | None, sandbox: Sandbox | None
) -> Kernel:
    if sandbox not in (None, *get_args(Sandbox)):
        raise ConfigError(f"sandbox must be one of {', '.join(get_args(Sandbox))}, not {sandbox!r}")
    configured = config.by_path
    roots = list(dict.fromkeys(map(os.path.realpath, folders))) or list(configured)
    loaded: dict[str, tuple[Plugin, PluginSettings]] = {}
    rejected: dict[str, Diagnostic] = {}
    for root in roots:
        plugin = load_agent_plugin(DiskFileSystem(), root, limits=config.load_limits)
        if isinstance(plugin, Rejection):
            rejected[root] = Diagnostic(plugin.section, plugin.rule, plugin.origin, plugin.message)
        elif plugin.name in loaded:
            message = f"the plugin at {loaded[plugin.name][0].root} has this name. Rename one"
            rejected[root] = Diagnostic("5.5", "name-taken", "plugin.json", message)
        else:
            settings = configured.get(root, PluginSettings())
            loaded[plugin.name] = plugin, evolve(settings, sandbox=sandbox or settings.sandbox)
    places = find_places(data_dir)
    return Kernel(list(loaded.values()), rejected, places, config.restart, config.limits)
