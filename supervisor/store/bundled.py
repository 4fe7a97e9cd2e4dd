"""The plugins that ship with plugsup, and the presets that list them. Both are data."""

import functools
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from supervisor.launch import BUNDLED_FOLDER

PRESET = "preset"


@functools.cache
def _preset() -> dict[str, Any]:
    file = Path(BUNDLED_FOLDER, PRESET, "preset.toml")
    return tomllib.loads(file.read_text(encoding="utf-8")) if file.exists() else {}


def bundled_names() -> list[str]:
    """In the preset's order. One whose folder was deleted is not there."""
    return [name for name in _preset().get("plugins", {}) if os.path.isdir(bundled_root(name))]


def bundled_root(name: str) -> str:
    return os.path.join(BUNDLED_FOLDER, name)


def bundled_entry(name: str, own: dict[str, Any]) -> dict[str, Any]:
    """Its entry for the config, with the user's `own` on top. Their powers add to the preset's."""
    given = _preset()["plugins"][name]
    entry = {"prefix": "", **given, **own, "path": bundled_root(name)}
    if isinstance(own.get("powers"), list):
        entry["powers"] = [*given.get("powers", ()), *own["powers"]]
    return entry


def expand_presets(names: Iterable[str]) -> list[str]:
    """The bundled plugins that these names of plugins and presets mean. Raises ValueError."""
    presets, known, wanted = _preset().get("presets", {}), bundled_names(), set[str]()
    for name in names:
        if name not in presets and name not in known:
            choice = ", ".join([*presets, *known]) or "none"
            raise ValueError(f"{name!r} is no bundled plugin or preset. There are: {choice}")
        wanted.update(presets.get(name, [name]))
    return [name for name in known if name in wanted]
