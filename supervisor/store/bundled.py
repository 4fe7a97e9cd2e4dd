"""The plugins that ship with plugsup, and the presets that name groups of them.

Both are listed in plugins/preset/preset.toml, so that no code has to name a bundled plugin.

A server of the user's own may have a bundled plugin's name, and the name then means that server.
So each bundled plugin also has a *long name*, `bundled.NAME`, which no other may take.
"""

import functools
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from supervisor.layout import BUNDLED_FOLDER

_LONG_PREFIX = "bundled."


@functools.cache
def _preset_file() -> dict[str, Any]:
    file = Path(BUNDLED_FOLDER, "preset", "preset.toml")
    return tomllib.loads(file.read_text(encoding="utf-8")) if file.exists() else {}


def bundled_names() -> list[str]:
    """The bundled plugins, in the order of preset.toml, without any whose folder was deleted."""
    return [name for name in _preset_file().get("plugins", {}) if os.path.isdir(bundled_root(name))]


def bundled_root(name: str) -> str:
    return os.path.join(BUNDLED_FOLDER, name)


def long_name(name: str) -> str:
    return _LONG_PREFIX + name


def find_bundled(word: str) -> str | None:
    """The name of the bundled plugin that has `word` as its name or its long name."""
    name = word.removeprefix(_LONG_PREFIX)
    return name if name in bundled_names() else None


def bundled_entry(name: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """A bundled plugin's config entry: the defaults in preset.toml, under the user's `overrides`.

    The user's powers are added to the default ones, and do not replace them.
    """
    defaults = _preset_file()["plugins"][name]
    entry = {"prefix": "", **defaults, **overrides, "path": bundled_root(name)}
    if isinstance(overrides.get("powers"), list):
        entry["powers"] = [*defaults.get("powers", ()), *overrides["powers"]]
    return entry


def expand_presets(names: Iterable[str]) -> list[str]:
    """Turn names of bundled plugins and of presets into names of plugins. Raises ValueError."""
    presets, known = _preset_file().get("presets", {}), bundled_names()
    wanted: set[str] = set()
    for word in names:
        name = find_bundled(word) or word
        if name not in presets and name not in known:
            choices = ", ".join([*presets, *known]) or "none"
            raise ValueError(f"{name!r} is no bundled plugin or preset. There are: {choices}")
        wanted.update(presets.get(name, [name]))
    return [name for name in known if name in wanted]
