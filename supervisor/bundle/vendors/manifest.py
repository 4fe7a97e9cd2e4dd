"""Find a vendor's manifest, join a marketplace's entry to it, and take its metadata."""

import posixpath
import re
import unicodedata
from typing import Any

import attrs

from supervisor.bundle.containment import PathFailure, PathFailureCause, PluginFolder
from supervisor.bundle.diagnostics import Diagnostic, quote
from supervisor.bundle.documents import MalformedFile, parse_json
from supervisor.bundle.limits import LoadLimits
from supervisor.bundle.manifest import Manifest, lenient_manifest, newer_version
from supervisor.bundle.marketplace import ENTRY_FILE, ENTRY_VERSION, LISTINGS
from supervisor.bundle.vendors.layouts import LAYOUTS, VendorLayout

SECTION = "vendor"


@attrs.frozen
class VendorManifest:
    """`origin` is the file that `fields` are from."""

    layout: VendorLayout
    origin: str
    fields: dict[str, Any]

    def listed(self, field: str) -> list[Any]:
        """A field that takes one item or several."""
        return _several(self.fields.get(field))

    def replaces(self, field: str) -> bool:
        return field in self.layout.replacing and bool(self.listed(field))

    def warning(self, rule: str, message: str) -> Diagnostic:
        return Diagnostic(SECTION, rule, self.origin, message)


def find_vendor_manifest(
    folder: PluginFolder, limits: LoadLimits
) -> VendorManifest | Diagnostic | None:
    """None if the folder is in no vendor's layout; a diagnostic rejects it."""
    own = None
    for layout in LAYOUTS:
        if isinstance(fields := _read(folder, layout.manifest, limits), Diagnostic):
            return fields
        if fields is not None:
            own = VendorManifest(layout, layout.manifest, fields)
            break
    kept = _read(folder, ENTRY_FILE, limits)
    if kept is not None:
        return kept if isinstance(kept, Diagnostic) else _joined(own, kept)
    if own is None and any(is_present(folder, listing) for listing in LISTINGS):
        message = "This is a marketplace, not a plugin; `plugsup install` lists what it offers."
        return Diagnostic("5.1", "manifest-missing", "plugin.json", message)
    return own


def standard_manifest(definition: VendorManifest, root: str) -> tuple[Manifest, list[Diagnostic]]:
    given = definition.fields.get("name")
    name = slug(given, ".") or slug(posixpath.basename(root), ".") or "plugin"
    found = []
    if name != given:
        why = f"{quote(given)} is not a standard name" if isinstance(given, str) else "It has none"
        found.append(definition.warning("name-changed", f"{why}, so it is named {quote(name)}."))
    return lenient_manifest(name, definition.fields), found


def slug(text: object, also: str = "") -> str:
    """The nearest standard name, which may be empty."""
    if not isinstance(text, str):
        return ""
    plain = unicodedata.normalize("NFKD", text[:256]).encode("ascii", "ignore").decode().lower()
    return re.sub(r"[.-]{2,}", "-", re.sub(f"[^a-z0-9{also}]", "-", plain))[:64].strip(".-")


def is_present(folder: PluginFolder, path: str) -> bool:
    """A broken link counts: whoever reads it will say what is wrong."""
    place = folder.locate(path)
    return not (isinstance(place, PathFailure) and place.cause is PathFailureCause.MISSING)


def inner_path(path: object) -> str | None:
    """A manifest's path in normal form, or None for what is no path inside the plugin."""
    if not isinstance(path, str) or not 0 < len(path) <= 1024:
        return None
    normal = posixpath.normpath(re.sub(r"^\$\{(\w*PLUGIN_ROOT|extensionPath)\}", ".", path))
    return None if normal.partition("/")[0] in ("", "..") else normal


def _read(
    folder: PluginFolder, origin: str, limits: LoadLimits
) -> dict[str, Any] | Diagnostic | None:
    data = folder.read(origin, limits.file_bytes)
    if isinstance(data, PathFailure):
        missing = data.cause is PathFailureCause.MISSING
        return None if missing else data.diagnostic("5.1", "manifest-unreadable", origin)
    fields = parse_json(data, limits.nesting)
    if isinstance(fields, MalformedFile):
        return Diagnostic("5.2", "invalid-json", origin, f"{origin} {fields.reason}.")
    if not isinstance(fields, dict):
        message = f'{origin} must hold one object; write {{"name": ...}}.'
        return Diagnostic("5.2", "manifest-not-an-object", origin, message)
    return newer_version(fields, origin) or fields


def _joined(own: VendorManifest | None, kept: dict[str, Any]) -> VendorManifest | Diagnostic:
    entry = kept.get("entry")
    layout = next((each for each in LAYOUTS if each.name == kept.get("layout")), None)
    if kept.get("version") != ENTRY_VERSION or not isinstance(entry, dict) or not layout:
        message = f"{ENTRY_FILE} is damaged or from a newer plugsup; upgrade, or install it again."
        return Diagnostic("5.2", "unsupported-schema-version", ENTRY_FILE, message)
    if own is None or entry.get("strict") is False:
        joined = VendorManifest(layout, ENTRY_FILE, entry)
    else:
        both = {key: own.listed(key) + _several(entry.get(key)) for key in ("skills", "mcpServers")}
        joined = attrs.evolve(own, fields=entry | own.fields | both)
    if kept.get("shares_root") and entry.get("skills"):
        layout = attrs.evolve(joined.layout, replacing=(*joined.layout.replacing, "skills"))
        return attrs.evolve(joined, layout=layout)
    return joined


def _several(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
