"""List the components of a vendor's plugin that plugsup does not run, such as its hooks."""

from typing import Any

from supervisor.bundle.containment import BadFile, PluginFolder
from supervisor.bundle.vendors.manifest import LAYOUTS, VendorManifest, inner_path
from supervisor.text import printable

MAX_NAMES = 64


def find_not_run(folder: PluginFolder, manifest: VendorManifest) -> dict[str, tuple[str, ...]]:
    """Return by kind the components' files, or their names if the manifest itself holds them."""
    experimental = manifest.fields.get("experimental")
    by_kind: dict[str, list[str]] = {}
    for field, default_path in manifest.layout.not_run.items():
        items = manifest.items(field)[:MAX_NAMES]
        if isinstance(experimental, dict) and field in experimental:
            items.append(experimental[field])
        if default_path and folder.has(default_path):
            items.append(default_path)
        kind = "context" if field == "contextFileName" else field
        by_kind[kind] = [name for item in items for name in _names(folder, item)]
    other_manifests = [layout.manifest for layout in LAYOUTS if layout.manifest != manifest.origin]
    by_kind["manifests"] = [path for path in other_manifests if folder.has(path)]
    return {kind: _for_display(names) for kind, names in by_kind.items() if names}


def _names(folder: PluginFolder, item: Any) -> list[str]:
    """The names in one item of a manifest's field: an inline object, a file, or a folder."""
    if isinstance(item, dict):
        if isinstance(name := item.get("name", item.get("server")), str):
            return [name]
        return list(item["hooks"] if isinstance(item.get("hooks"), dict) else item)
    if (path := inner_path(item)) is None:
        return ["?"]
    names = folder.names(path, MAX_NAMES)
    if isinstance(names, BadFile):
        return [path]
    return [f"{path}/{name}" for name in names if not name.startswith(".")]


def _for_display(names: list[str]) -> tuple[str, ...]:
    unique = list(dict.fromkeys(names))
    shown = tuple(printable(name, 120) for name in unique[:MAX_NAMES])
    return (*shown, "...") if len(unique) > MAX_NAMES else shown
