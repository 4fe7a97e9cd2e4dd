"""A repository's list of plugins, in Claude's, Codex's or Cursor's format. Fetches nothing."""

import json
import os
import posixpath
import re
from typing import Any

import attrs

from supervisor.bundle.containment import PathFailure, PathFailureCause, PluginFolder, open_folder
from supervisor.bundle.diagnostics import LIMIT_RULE, Diagnostic, quote, sanitize
from supervisor.bundle.documents import MalformedFile, parse_json
from supervisor.bundle.filesystem import FileKind, FileSystem
from supervisor.bundle.limits import LoadLimits
from supervisor.text import printable

LISTINGS = {
    ".claude-plugin/marketplace.json": "claude",
    ".agents/plugins/marketplace.json": "codex",
    ".cursor-plugin/marketplace.json": "cursor",
}
# Where an installed plugin keeps its entry, which may be all the manifest that it has.
ENTRY_FILE, ENTRY_VERSION = ".plugsup-entry.json", 1

_DEFAULT_LIMITS = LoadLimits()
# Not file://, a path or one of git's helpers: a listing must not point into this machine.
_GIT_URL = re.compile(r"(?:https://|ssh://|git@)[A-Za-z0-9][!-~]{1,2000}")
_GITHUB = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,38}/[A-Za-z0-9_.-]{1,100}")
_REF = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_./@+-]{0,254}")
_COMMIT = re.compile(r"[0-9a-fA-F]{40}|[0-9a-fA-F]{64}")


@attrs.frozen
class MarketplaceEntry:
    """One plugin: `subfolder` of the git repository at `url`, or else of the marketplace itself.

    With a `problem` it can be shown but not installed. `entry` is the content for `ENTRY_FILE`.
    """

    name: str
    description: str = ""
    url: str | None = None
    ref: str | None = None
    commit: str | None = None
    subfolder: str = ""
    problem: str | None = None
    entry: bytes = attrs.field(default=b"", repr=False)


@attrs.frozen
class Marketplace:
    name: str
    origin: str
    plugins: tuple[MarketplaceEntry, ...]


class _BadSourceError(Exception):
    """The argument says why an entry's source can't be used."""


def read_marketplace(
    fs: FileSystem, root: str | os.PathLike[str], limits: LoadLimits = _DEFAULT_LIMITS
) -> Marketplace | Diagnostic | None:
    """The first listing in `root`, why that is unusable, or None if there is none. Never raises."""
    folder = open_folder(fs, os.fspath(root))
    if isinstance(folder, PathFailure):
        return None
    for origin in LISTINGS:
        # One file describes all the plugins, so it may be larger than a manifest.
        data = folder.read(origin, 8 * limits.file_bytes)
        if isinstance(data, PathFailure) and data.cause is PathFailureCause.MISSING:
            continue
        found = _parse(folder, origin, data, limits)
        return sanitize(found, limits) if isinstance(found, Diagnostic) else found
    return None


def _parse(
    folder: PluginFolder, origin: str, data: bytes | PathFailure, limits: LoadLimits
) -> Marketplace | Diagnostic:
    if isinstance(data, PathFailure):
        return data.diagnostic("vendor", "marketplace-invalid", origin)
    document = parse_json(data, limits.nesting)
    if not isinstance(document, dict) or not isinstance(document.get("plugins"), list):
        why = document.reason if isinstance(document, MalformedFile) else 'needs an array "plugins"'
        return Diagnostic("vendor", "marketplace-invalid", origin, f"{origin} {why}.")
    if len(document["plugins"]) > limits.folder_entries:
        message = f"{origin} lists over {limits.folder_entries:,} plugins; split it."
        return Diagnostic("vendor", LIMIT_RULE, origin, message)
    metadata = document.get("metadata")
    under = _text(metadata, "pluginRoot")[:1024] if isinstance(metadata, dict) else ""
    plugins: dict[str, MarketplaceEntry] = {}
    for position, entry in enumerate(document["plugins"], 1):
        if not isinstance(entry, dict) or not _text(entry, "name"):
            entry = {"name": f"#{position}"}  # Shown, as one without a source.
        listed = _listed(folder, entry, under, LISTINGS[origin])
        plugins.setdefault(listed.name, listed)
    return Marketplace(printable(_text(document, "name"), 80), origin, tuple(plugins.values()))


def _listed(
    folder: PluginFolder, entry: dict[str, Any], under: str, layout: str
) -> MarketplaceEntry:
    name, description = printable(entry["name"], 80), " ".join(_text(entry, "description").split())
    listed = MarketplaceEntry(name, printable(description, 300))
    source = entry.get("source")
    if isinstance(source, str):
        source = {"source": "url" if ":" in source else "local", "url": source, "path": source}
        if source["source"] == "url":
            del source["path"]
    try:
        if not isinstance(source, dict):
            raise _BadSourceError('its entry needs a "name" and a "source"')
        if source.get("source") == "local":
            listed = attrs.evolve(listed, subfolder=_local(folder, _text(source, "path"), under))
        else:
            listed = _remote(listed, source)
    except _BadSourceError as fault:
        return attrs.evolve(listed, problem=str(fault))
    # At the marketplace's own root, `skills` also holds those of the other entries.
    shares_root = not (listed.url or listed.subfolder)
    kept = {"version": ENTRY_VERSION, "layout": layout, "shares_root": shares_root, "entry": entry}
    return attrs.evolve(listed, entry=json.dumps(kept).encode())


def _local(folder: PluginFolder, path: str, under: str) -> str:
    if under and path != "." and not path.startswith(("./", "/")):
        path = f"{under}/{path}"
    place = folder.locate(_subfolder(path))
    if isinstance(place, PathFailure):
        raise _BadSourceError(f"its folder {quote(path)} {place.reason}")
    if place.kind is not FileKind.FOLDER:
        raise _BadSourceError(f"its source {quote(path)} is {place.kind.value}, not a folder")
    return "/".join(place.parts)


def _remote(listed: MarketplaceEntry, source: dict[str, Any]) -> MarketplaceEntry:
    if (kind := _text(source, "source")) not in ("github", "url", "git", "git-subdir"):
        raise _BadSourceError(
            f"its source is of the kind {quote(kind)}, and only folders and git work"
        )
    url, ref, commit = (_text(source, key) for key in ("url", "ref", "sha"))
    if _GITHUB.fullmatch(url := _text(source, "repo") or url):
        url = f"https://github.com/{url.removesuffix('.git')}.git"
    if not _GIT_URL.fullmatch(url):
        raise _BadSourceError(
            "its repository must be OWNER/NAME, or an https://, ssh:// or git@ URL"
        )
    if (ref and not _REF.fullmatch(ref)) or (commit and not _COMMIT.fullmatch(commit)):
        raise _BadSourceError(
            'its "ref" must be a branch or tag, and its "sha" a whole commit hash'
        )
    subfolder = _subfolder(_text(source, "path"))
    return attrs.evolve(
        listed, url=url, ref=ref or None, commit=commit.lower() or None, subfolder=subfolder
    )


def _subfolder(path: str) -> str:
    if path.startswith("/") or ".." in path.split("/") or not path.isprintable():
        raise _BadSourceError(f'its folder {quote(path)} must be a relative path without ".."')
    return "" if (normal := posixpath.normpath(path)) == "." else normal


def _text(table: dict[str, Any], key: str) -> str:
    return value.strip() if isinstance(value := table.get(key), str) else ""
