"""Read `config.toml` into settings."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from attrs import evolve, field, frozen

from supervisor.bundle import LoadLimits
from supervisor.kernel import Limits, PluginSettings, RestartPolicy
from supervisor.kernel.settings import GatewaySettings
from supervisor.launch import is_bundled
from supervisor.store.bundled import bundled_entry, bundled_names, expand
from supervisor.store.entries import normal_entry
from supervisor.store.locations import default_config_path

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

    @property
    def names(self) -> dict[str, str]:
        """Entries by the real path. They belong to it, never to whichever folder claims a name."""
        return {os.path.realpath(each.path or ""): name for name, each in self.plugins.items()}

    @property
    def by_path(self) -> dict[str, PluginSettings]:
        return {root: self.plugins[name] for root, name in self.names.items()}

    def settings_for(self, root: str) -> PluginSettings:
        """Those of its entry. Without one, a bundled plugin has the preset's."""
        name = os.path.basename(root)
        if root in self.names or not (is_bundled(root) and name in bundled_names()):
            return self.by_path.get(root, PluginSettings())
        from supervisor.store.structure import structure

        return structure(bundled_entry(name, {}), PluginSettings)

    def as_written(self, root: str) -> str:
        """The path by which the config names the plugin at `root`, if it does."""
        return self.by_path.get(root, PluginSettings()).path or root

    @property
    def load_limits(self) -> LoadLimits:
        limits = self.limits
        return LoadLimits(
            file_bytes=limits.file_bytes, nesting=limits.nesting, skills=limits.skills
        )


def load_config(path: str | os.PathLike[str] | None) -> Config:
    if path is not None:
        return read_config(path)
    return read_config(default) if os.path.lexists(default := default_config_path()) else Config()


def read_config(path: str | os.PathLike[str]) -> Config:
    with blaming(path):
        # Without "..", as every path that we follow: a plugin may own the folder before it.
        file = os.path.abspath(path)
        return parse_config(Path(file).read_text(encoding="utf-8-sig"), file)


def parse_config(text: str, file: str) -> Config:
    from supervisor.store.structure import structure  # cattrs is slow to import.

    table = tomllib.loads(text)
    if table.get("version", FORMAT) != FORMAT:
        raise ValueError(f"its version is not {FORMAT}. A newer plugsup may read it")
    if isinstance(entries := table.get("plugins"), dict):
        for name, entry in entries.items():
            if isinstance(entry, dict) and "path" not in entry and name in bundled_names():
                entries[name] = bundled_entry(name, entry)
    found = structure(table, _Tables)
    expand(found.bundled)
    if found.limits.nesting > MAX_NESTING:
        raise ValueError(f"limits.nesting may be at most {MAX_NESTING}")
    config = Config(found.version, found.restart, found.limits, found.gateway, file=file)
    folder = os.path.dirname(file)
    plugins = {name: normal_entry(name, each, folder) for name, each in found.plugins.items()}
    config = evolve(config, plugins=plugins, bundled=found.bundled)
    if doubled := plugins.keys() - config.names.values():
        raise ValueError(f"plugins.{min(doubled)} has the same path as a later entry. Merge them")
    return config


@contextmanager
def blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as fault:
        raise ConfigError(f"{path}: {fault.strerror or fault}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: it is not UTF-8. Save it as UTF-8") from None
    except (ValueError, RecursionError) as fault:
        raise ConfigError(f"{path}: {fault}") from None
