"""Read `config.toml` into settings. An unknown key is an error: it may be a rule left unkept."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any, get_args

from attrs import evolve, field, frozen

from supervisor.bundle import LoadLimits
from supervisor.kernel import Limits, PluginSettings, RestartPolicy
from supervisor.launch import Sandbox

FORMAT = 1
# Far enough below Python's recursion limit for msgspec to decode what passes.
MAX_NESTING = 500

_PREFIX = re.compile(r"([A-Za-z0-9-]+(_[A-Za-z0-9-]+)*)?")


class ConfigError(Exception):
    """The config file or an option is unusable. The message names the cause."""


@frozen
class Config:
    version: int = FORMAT
    restart: RestartPolicy = field(factory=RestartPolicy)
    limits: Limits = field(factory=Limits)
    plugins: dict[str, PluginSettings] = field(factory=dict)

    @property
    def by_path(self) -> dict[str, PluginSettings]:
        """Settings belong to a path, never to whichever folder claims a name."""
        return {each.path: each for each in self.plugins.values() if each.path}

    @property
    def load_limits(self) -> LoadLimits:
        limits = self.limits
        return LoadLimits(
            file_bytes=limits.file_bytes, nesting=limits.nesting, skills=limits.skills
        )


def read_config(path: str | os.PathLike[str]) -> Config:
    """Plugins' paths come back absolute, with symlinks resolved."""
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        if table.get("version", FORMAT) != FORMAT:
            raise ValueError(f"its version is not {FORMAT}. A newer plugsup may read it")
        config = _structure(table)
        if config.limits.nesting > MAX_NESTING:
            raise ValueError(f"limits.nesting may be at most {MAX_NESTING}")
        folder = os.path.dirname(os.path.abspath(path))
        plugins = {name: _anchor(name, each, folder) for name, each in config.plugins.items()}
    except OSError as fault:
        raise ConfigError(f"{path}: {fault.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: it is not UTF-8. Save it as UTF-8") from None
    except (ValueError, RecursionError) as fault:
        raise ConfigError(f"{path}: {fault}") from None
    return evolve(config, plugins=plugins)


def _anchor(name: str, settings: PluginSettings, folder: str) -> PluginSettings:
    if settings.path is None:
        raise ValueError(f"plugins.{name} needs a path")
    if not _PREFIX.fullmatch(settings.prefix or ""):
        raise ValueError(f"plugins.{name}.prefix may hold letters, digits, - and single inner _")
    path = os.path.join(folder, os.path.expanduser(settings.path))
    return evolve(settings, path=os.path.realpath(path))


def _structure(table: dict[str, Any]) -> Config:
    import cattrs  # Only here: most starts have no config file.

    def explain(fault: BaseException, _: type | None) -> str:
        if isinstance(fault, cattrs.ForbiddenExtraKeysError):
            return f"unknown key {', '.join(sorted(fault.extra_fields))}"
        return str(fault) if isinstance(fault, ValueError) else "expected a table"

    converter = cattrs.Converter(forbid_extra_keys=True)
    converter.register_structure_hook(int, _number)
    converter.register_structure_hook(float, _number)
    converter.register_structure_hook(str, _text)
    converter.register_structure_hook_func(lambda kind: kind is Sandbox, _sandbox)
    try:
        return converter.structure(table, Config)
    except cattrs.BaseValidationError as faults:
        first = cattrs.transform_error(faults, format_exception=explain)[0]
        what, _, where = first.rpartition(" @ $")
        where = re.sub(r"\['(.*?)'\]", r".\1", where).removeprefix(".")
        raise ValueError(f"{where}: {what}" if where else what) from None


def _number(value: Any, kind: type) -> Any:
    if type(value) not in (int, kind) or not 0 < value < 2**63:
        raise ValueError(f"expected a {'whole ' * (kind is int)}number above 0, not {value!r}")
    return value


def _text(value: object, _: type) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected a string, not {value!r}")
    return value


def _sandbox(value: object, _: type) -> object:
    if value not in get_args(Sandbox):
        raise ValueError(f"expected one of {', '.join(get_args(Sandbox))}, not {value!r}")
    return value
