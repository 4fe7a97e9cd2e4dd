"""Read `config.toml` into settings."""

import os
import shlex
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from attrs import evolve, field, frozen

from supervisor.bundle import DiskFileSystem, LoadLimits, Plugin, Rejection, load_agent_plugin
from supervisor.launch import is_bundled
from supervisor.settings import GatewaySettings, Limits, PluginSettings, RestartPolicy
from supervisor.store.bundled import bundled_entry, bundled_names, expand_presets
from supervisor.store.installed import InstalledPlugin, current_install, read_records
from supervisor.store.locations import default_config_path
from supervisor.store.normalizing import normalize_entry

FORMAT = 1
# Far enough below Python's recursion limit for msgspec to decode what passes.
MAX_NESTING = 500


class ConfigError(Exception):
    """The config file or an option is unusable. The message names the cause."""


@frozen
class _Tables:
    version: int = FORMAT
    restart: RestartPolicy = field(factory=RestartPolicy)
    limits: Limits = field(factory=Limits)
    gateway: GatewaySettings = field(factory=GatewaySettings)
    plugins: dict[str, PluginSettings] = field(factory=dict)
    # The bundled plugins and presets that are on, whatever folders a command names.
    bundled: tuple[str, ...] = ()


@frozen
class Config(_Tables):
    """Plugins' paths are absolute, and otherwise as they were written."""

    # Absolute. The default one need not exist.
    file: str = field(factory=default_config_path)
    # By root. Each is in `plugins` too: under a key in `implied`, if the file has no entry for it.
    installed: dict[str, InstalledPlugin] = field(factory=dict)
    implied_keys: frozenset[str] = frozenset()
    # The entries without a path whose plugin is not installed. They give nothing to anyone.
    uninstalled: dict[str, PluginSettings] = field(factory=dict)
    # The source to which each entry without a path belongs, if there has ever been one.
    sources: dict[str, str] = field(factory=dict)
    # What is wrong with the records that cannot be read, by name.
    damaged: dict[str, str] = field(factory=dict)

    @cached_property
    def key_by_root(self) -> dict[str, str]:
        """Entries by the real path. They belong to it, never to whichever folder claims a name."""
        return {os.path.realpath(each.path or ""): name for name, each in self.plugins.items()}

    @cached_property
    def settings_by_root(self) -> dict[str, PluginSettings]:
        return {root: self.plugins[name] for root, name in self.key_by_root.items()}

    def resolve_folder(self, word: str) -> str:
        """An installed plugin's name means it, whatever lies in the folder that we are run in."""
        return next((root for root, each in self.installed.items() if each.name == word), word)

    def settings_for(self, root: str) -> PluginSettings:
        """Those of its entry. Without one, a bundled plugin has the preset's."""
        name = os.path.basename(root)
        if root in self.key_by_root or not (is_bundled(root) and name in bundled_names()):
            return self.settings_by_root.get(root, PluginSettings())
        from supervisor.store.structure import structure

        return structure(bundled_entry(name, {}), PluginSettings)

    def storage_key(self, root: str) -> str:
        """What its pins and logins go by: its path as the config has it, or its identity."""
        if root in self.installed:
            return self.installed[root].identity
        return self.settings_by_root.get(root, PluginSettings()).path or root

    def command_handle(self, root: str) -> str:
        """The words that name a plugin to `grant` and `trust`."""
        name = self.key_by_root.get(root, os.path.basename(root) if is_bundled(root) else "")
        if root in self.installed and self.installed[root].name not in self.plugins:
            name = self.installed[root].name
        words = [name if name[:1].isalnum() and "/" not in name else root]
        return shlex.join(words + ["--config", self.file] * (self.file != default_config_path()))

    def load_plugin(self, root: str) -> Plugin | Rejection:
        """Within the user's limits. An installed tree is not checked: see `load_verified`."""
        return load_agent_plugin(DiskFileSystem(), root, limits=self.load_limits)

    @property
    def load_limits(self) -> LoadLimits:
        limits = self.limits
        return LoadLimits(
            file_bytes=limits.file_bytes, nesting=limits.nesting, skills=limits.skills
        )


def load_config(path: str | os.PathLike[str] | None) -> Config:
    if path is not None:
        return read_config(path)
    return open_config(None)


def open_config(path: str | os.PathLike[str] | None) -> Config:
    """Like `load_config`, but a file that is named and missing is about to be made."""
    file = os.path.abspath(default_config_path() if path is None else path)
    return read_config(file) if os.path.lexists(file) else _with_installed(Config(file=file), {})


def read_config(path: str | os.PathLike[str]) -> Config:
    with as_config_error(path):
        # Without "..", as every path that we follow: a plugin may own the folder before it.
        file = os.path.abspath(path)
        return parse_config(Path(file).read_text(encoding="utf-8-sig"), file)


def parse_config(text: str, file: str) -> Config:
    from supervisor.store.structure import structure  # cattrs is slow to import.

    table = tomllib.loads(text)
    if table.get("version", FORMAT) != FORMAT:
        raise ValueError(f"its version is not {FORMAT}. A newer plugsup may read it")
    sources = {}
    if isinstance(entries := table.get("plugins"), dict):
        for name, entry in entries.items():
            if isinstance(entry, dict) and "source" in entry:
                sources[name] = entry.pop("source")
                if "path" in entry or not isinstance(sources[name], str):
                    raise ValueError(f"plugins.{name}.source takes a string, in place of a path")
            elif isinstance(entry, dict) and "path" not in entry and name in bundled_names():
                entries[name] = bundled_entry(name, entry)
    found = structure(table, _Tables)
    expand_presets(found.bundled)
    if found.limits.nesting > MAX_NESTING:
        raise ValueError(f"limits.nesting may be at most {MAX_NESTING}")
    config = Config(found.version, found.restart, found.limits, found.gateway, file=file)
    folder = os.path.dirname(file)
    plugins = {name: normalize_entry(name, each, folder) for name, each in found.plugins.items()}
    config = _with_installed(evolve(config, plugins=plugins, bundled=found.bundled), sources)
    if doubled := config.plugins.keys() - config.key_by_root.values():
        raise ValueError(f"plugins.{min(doubled)} has the same path as a later entry. Merge them")
    return config


def _with_installed(config: Config, named: dict[str, str]) -> Config:
    """Give each installed plugin the entry that belongs to its source, and never another."""
    records, damaged = read_records()
    by_source = {each.source: each for each in filter(None, map(current_install, records.values()))}
    plugins, dormant, sources, implied = {}, {}, {}, set()
    for key, entry in config.plugins.items():
        if entry.path is not None:
            plugins[key] = entry
            continue
        if key in named or key in records:
            sources[key] = named[key] if key in named else records[key].first_source
        if owner := by_source.get(sources.get(key, "")):
            plugins[key] = _installed_entry(entry, owner)
        else:
            dormant[key] = entry
    installed = {each.root: each for each in by_source.values()}
    paths = {os.path.realpath(each.path or "") for each in plugins.values()}
    for root, each in installed.items():
        if root not in paths:
            implied.add(key := unused_key(each.name, [*plugins, *dormant]))
            plugins[key] = _installed_entry(PluginSettings(), each)
    config = evolve(config, plugins=plugins, uninstalled=dormant, sources=sources, damaged=damaged)
    return evolve(config, installed=installed, implied_keys=frozenset(implied))


def _installed_entry(entry: PluginSettings, installed: InstalledPlugin) -> PluginSettings:
    return evolve(entry, path=installed.root, pin=entry.pin is not False)


def unused_key(name: str, taken: Iterable[str]) -> str:
    """Another plugin may have an entry under this name, whose grants must stay its own."""
    taken = set(taken)
    candidates = [name, *(f"{name}-{number}" for number in range(2, len(taken) + 3))]
    return next(each for each in candidates if each not in taken)


@contextmanager
def as_config_error(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as fault:
        raise ConfigError(f"{path}: {fault.strerror or fault}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: it is not UTF-8. Save it as UTF-8") from None
    except (ValueError, RecursionError) as fault:
        raise ConfigError(f"{path}: {fault}") from None
