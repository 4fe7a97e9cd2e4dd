"""Describe the vendors' layouts, and find the manifest that says which one a plugin has.

If the plugin was installed from a marketplace, its entry there is merged into the manifest.
"""

import posixpath
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from supervisor.bundle.containment import BadFile, PluginFolder
from supervisor.bundle.diagnostics import Diagnostic, quote
from supervisor.bundle.manifest import Manifest, build_manifest, parse_fields
from supervisor.bundle.marketplace import ENTRY_FILE, ENTRY_VERSION, LISTINGS
from supervisor.bundle.stdio import leaves_folder
from supervisor.versioned import FormatError, decode_versioned

SECTION = "vendor"


class VendorLayout(Struct, frozen=True):
    """Where one vendor's client looks for the parts of a plugin, and how it reads them.

    mcp_files        The default files of servers. The first that exists counts.
    not_run          The manifest fields of what plugsup doesn't run, each with its default path.
    replacing        The manifest fields that replace their default path. Others add to it.
    skill_depth      How many folders deep a skill may lie.
    bare_references  Whether `$NAME` is a reference, like `${NAME}`.
    exports_options  Whether a server gets every declared option as a variable, without naming it.
    """

    name: str
    manifest: str
    mcp_files: tuple[str, ...]
    not_run: Mapping[str, str | None]
    replacing: tuple[str, ...] = ()
    skill_depth: int = 1
    bare_references: bool = False
    exports_options: bool = False


_COMMON = {"commands": "commands", "agents": "agents", "hooks": "hooks/hooks.json"}

# In the order of preference.
LAYOUTS = (
    VendorLayout(
        name="claude",
        manifest=".claude-plugin/plugin.json",
        mcp_files=(".mcp.json",),
        not_run={
            **_COMMON,
            "lspServers": ".lsp.json",
            "outputStyles": "output-styles",
            "workflows": "workflows",
            "themes": "themes",
            "monitors": "monitors/monitors.json",
            "settings": "settings.json",
            "bin": "bin",
            "channels": None,
            "dependencies": None,
        },
    ),
    VendorLayout(
        name="codex",
        manifest=".codex-plugin/plugin.json",
        mcp_files=(".mcp.json",),
        not_run={**_COMMON, "apps": ".app.json"},
        replacing=("mcpServers",),
        skill_depth=6,
    ),
    VendorLayout(
        name="cursor",
        manifest=".cursor-plugin/plugin.json",
        mcp_files=("mcp.json", ".mcp.json"),
        not_run={**_COMMON, "rules": "rules"},
        replacing=("mcpServers", "skills"),
    ),
    VendorLayout(
        name="gemini",
        manifest="gemini-extension.json",
        mcp_files=(),
        not_run={
            **_COMMON,
            "contextFileName": "GEMINI.md",
            "policies": "policies",
            "themes": None,
            "excludeTools": None,
        },
        bare_references=True,
        exports_options=True,
    ),
)


class VendorManifest(Struct, frozen=True):
    """A manifest in a vendor's layout: the unchecked JSON `fields` of the file `origin`."""

    layout: VendorLayout
    origin: str
    fields: dict[str, Any]

    def items(self, field: str) -> list[Any]:
        """The value of a field that takes one item or a list of them, always as a list."""
        value = self.fields.get(field) or []
        return value if isinstance(value, list) else [value]

    def replaces_default(self, field: str) -> bool:
        """Whether the field is set, and in this layout takes the place of its default path."""
        return field in self.layout.replacing and bool(self.items(field))

    def warning(self, rule: str, message: str) -> Diagnostic:
        return Diagnostic(SECTION, rule, self.origin, message)

    def to_standard(self, root: str) -> tuple[Manifest, list[Diagnostic]]:
        """Return the standard manifest, with a warning if the plugin had to be named anew."""
        given = self.fields.get("name")
        name = slug(given, keep=".") or slug(posixpath.basename(root), keep=".") or "plugin"
        manifest = build_manifest(name, self.fields)
        if name == given:
            return manifest, []
        reason = "The plugin has no name"
        if isinstance(given, str):
            reason = f"{quote(given)} is not a standard name"
        return manifest, [self.warning("name-changed", f"{reason}, so it is named {quote(name)}.")]


class _EntryFile(Struct, frozen=True):
    """The content of ENTRY_FILE. `shares_root` is set for a plugin at its marketplace's root."""

    layout: Literal["claude", "codex", "cursor", "gemini"]
    entry: dict[str, Any]
    shares_root: bool = False


def find_vendor_manifest(folder: PluginFolder) -> VendorManifest | Diagnostic | None:
    """Return the manifest, or why the plugin is rejected, or None if it has no vendor's layout."""
    manifest = None
    if layout := next((layout for layout in LAYOUTS if folder.has(layout.manifest)), None):
        fields = parse_fields(folder.read(layout.manifest), layout.manifest, folder.limits.nesting)
        if isinstance(fields, Diagnostic):
            return fields
        manifest = VendorManifest(layout, layout.manifest, fields)
    if folder.has(ENTRY_FILE):
        stored = _read_entry_file(folder)
        return stored if isinstance(stored, Diagnostic) else _merge(manifest, stored)
    if manifest is None and any(map(folder.has, LISTINGS)):
        message = "This is a marketplace, not a plugin; `plugsup install` lists what it offers."
        return Diagnostic("5.1", "manifest-missing", "plugin.json", message)
    return manifest


def slug(text: object, keep: str = "") -> str:
    """The standard name nearest to `text`, which may be empty. `keep` allows more characters."""
    if not isinstance(text, str):
        return ""
    plain = unicodedata.normalize("NFKD", text[:256]).encode("ascii", "ignore").decode().lower()
    return re.sub(r"[.-]{2,}", "-", re.sub(f"[^a-z0-9{keep}]", "-", plain))[:64].strip(".-")


def inner_path(path: object) -> str | None:
    """Normalize a path from a manifest, or return None if it is not a path inside the plugin."""
    if not isinstance(path, str) or not 0 < len(path) <= 1024:
        return None
    normal = posixpath.normpath(re.sub(r"^\$\{(\w*PLUGIN_ROOT|extensionPath)\}", ".", path))
    return None if leaves_folder(normal) else normal


def _read_entry_file(folder: PluginFolder) -> _EntryFile | Diagnostic:
    """Read ENTRY_FILE. A plugin could have shipped its own, so it must first pass as a manifest."""
    data = folder.read(ENTRY_FILE)
    if isinstance(error := parse_fields(data, ENTRY_FILE, folder.limits.nesting), Diagnostic):
        return error
    assert not isinstance(data, BadFile)
    try:
        return decode_versioned(data, _EntryFile, ENTRY_VERSION, name=ENTRY_FILE, surrogates=True)
    except FormatError:
        message = f"{ENTRY_FILE} is damaged or from a newer plugsup; upgrade, or install it again."
        return Diagnostic("5.2", "unsupported-schema-version", ENTRY_FILE, message)


def _merge(manifest: VendorManifest | None, stored: _EntryFile) -> VendorManifest:
    """Add the entry's skills and servers to the manifest's; in other fields the manifest wins.

    With no manifest, or with `"strict": false` in the entry, the entry is the manifest.
    """
    layout = next(layout for layout in LAYOUTS if layout.name == stored.layout)
    merged = entry = VendorManifest(layout, ENTRY_FILE, stored.entry)
    if manifest and stored.entry.get("strict") is not False:
        joined = {key: manifest.items(key) + entry.items(key) for key in ("skills", "mcpServers")}
        merged = replace(manifest, fields=entry.fields | manifest.fields | joined)
    if stored.shares_root and entry.items("skills"):
        layout = replace(merged.layout, replacing=(*merged.layout.replacing, "skills"))
        return replace(merged, layout=layout)
    return merged
