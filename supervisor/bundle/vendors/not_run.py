"""Name the components that only the vendor's own client runs."""

from typing import Any

from supervisor.bundle.containment import PathFailure, PluginFolder
from supervisor.bundle.vendors.layouts import LAYOUTS
from supervisor.bundle.vendors.manifest import VendorManifest, inner_path, is_present
from supervisor.text import printable

MAX_NAMES = 64

_KINDS = {"contextFileName": "context"}


def find_not_run(folder: PluginFolder, definition: VendorManifest) -> dict[str, tuple[str, ...]]:
    """By kind: their files, or the names of those that the manifest itself holds."""
    trial = definition.fields.get("experimental")
    found: dict[str, list[str]] = {}
    for field, default in definition.layout.others.items():
        items = definition.listed(field)[:MAX_NAMES]
        items += [trial[field]] if isinstance(trial, dict) and field in trial else []
        items += [default] if default and is_present(folder, default) else []
        found[field] = [name for item in items for name in _names(folder, item)]
    manifests = [each.manifest for each in LAYOUTS if each.manifest != definition.origin]
    found["manifests"] = [path for path in manifests if is_present(folder, path)]
    return {_KINDS.get(field, field): _shown(names) for field, names in found.items() if names}


def _names(folder: PluginFolder, item: Any) -> list[str]:
    if isinstance(item, dict):
        inner = item.get("hooks", item)
        if isinstance(name := item.get("name", item.get("server")), str):
            return [name]
        return list(inner if isinstance(inner, dict) else item)
    if (path := inner_path(item)) is None:
        return ["?"]
    names = folder.names(path, MAX_NAMES)
    if isinstance(names, PathFailure):
        return [path]
    return [f"{path}/{name}" for name in names if not name.startswith(".")]


def _shown(names: list[str]) -> tuple[str, ...]:
    once = list(dict.fromkeys(names))
    return (*(printable(name, 120) for name in once[:MAX_NAMES]), *["..."][: len(once) > MAX_NAMES])
