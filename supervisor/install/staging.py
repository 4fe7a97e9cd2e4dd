"""From a source to a plugin's files in a temp folder, loaded and ready to be shown."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from attrs import evolve, field, frozen

from supervisor.bundle import Diagnostic, DiskFileSystem, Plugin, Rejection
from supervisor.bundle.marketplace import (
    ENTRY_FILE,
    Marketplace,
    MarketplaceEntry,
    read_marketplace,
)
from supervisor.install.budget import InstallBudget
from supervisor.install.folder import copy_folder
from supervisor.install.os_errors import explained_os_errors
from supervisor.install.source import HIDDEN_QUERY, InstallSource, marketplace_source
from supervisor.install.tree import TreeWriter
from supervisor.launch.containment import is_within
from supervisor.launch.folders import temp_folder
from supervisor.launch.planner import Planner
from supervisor.store import Config, find_host_paths
from supervisor.store.installed import FILE_NAME, InstalledPlugin, InstallError, Release
from supervisor.store.integrity import TreeListing, list_tree, listing_digest, save_listing


@frozen
class FetchedSource:
    """A source's files, on this machine."""

    source: InstallSource
    folder: str
    # What to call a plugin whose manifest does not say.
    name: str
    commit: str | None = None
    # By absolute path.
    left_out: dict[str, str] = field(factory=dict)


@frozen
class StagedPlugin:
    """`plugin.root` is in the temp folder, and `installed.root` is where it would go."""

    plugin: Plugin
    installed: InstalledPlugin
    files: TreeListing
    size: int
    left_out: dict[str, str]


class StagingArea:
    def __init__(self, scratch: str, config: Config, budget: InstallBudget) -> None:
        self._scratch, self._config, self._budget = scratch, config, budget
        self._places = find_host_paths(config)

    def fetch(self, source: InstallSource) -> FetchedSource:
        self._budget.restart()
        top, commit, left_out = source.location, None, {}
        if source.kind != "folder":
            top = os.path.join(tempfile.mkdtemp(dir=self._scratch), "files")
            commit = self._receive(source, tree := TreeWriter(top, self._budget, "Unpacking"))
            left_out = {f"{top}/{path}": why for path, why in tree.left_out.items()}
            if source.kind == "archive" and not (source.subdir and _holds(top, source.subdir)):
                top = _unwrapped(top)
        if not _holds(top, source.subdir):
            raise InstallError(f"there is no folder {source.subdir or top} in that source")
        folder = os.path.realpath(os.path.join(top, source.subdir))
        return FetchedSource(source, folder, source.name, commit, left_out)

    def marketplace(self, fetched: FetchedSource) -> Marketplace | None:
        """The plugins to choose from, unless it is just one plugin."""
        found = read_marketplace(DiskFileSystem(), fetched.folder, self._config.load_limits)
        if found and not fetched.source.plugin:
            itself = self._config.load_plugin(fetched.folder)
            is_listed = isinstance(found, Marketplace) and any(map(_is_at_root, found.plugins))
            if isinstance(itself, Plugin) and (itself.layout == "standard" or not is_listed):
                return None
        if isinstance(found, Diagnostic):
            raise InstallError(found.message)
        return found

    def stage(self, fetched: FetchedSource, recorded_as: str = "") -> StagedPlugin:
        source, entry = fetched.source, b""
        if source.plugin:
            listed = self._listed(fetched)
            fetched, entry = self._follow(listed, fetched), listed.entry
        self._check_outside(fetched.folder)
        if not entry:
            self._require(fetched.folder)  # Before copying what may be a whole home folder.
        self._budget.restart()
        holder = Path(self._scratch, secrets.token_hex(6))
        holder.mkdir()
        root = holder / (fetched.name if FILE_NAME.fullmatch(fetched.name) else "plugin")
        copy_folder(fetched.folder, tree := TreeWriter(str(root), self._budget, "Copying"))
        if entry:
            if (root / ENTRY_FILE).is_dir():
                raise InstallError(f"it has a folder {ENTRY_FILE}, a name that plugsup needs")
            (root / ENTRY_FILE).unlink(missing_ok=True)
            (root / ENTRY_FILE).write_bytes(entry)
        name = self._require(str(root)).name
        if not FILE_NAME.fullmatch(name):
            raise InstallError(f"{name[:200]!r} cannot be the name of an installed plugin")
        plugin = self._require(str(root.rename(holder / name)))
        save_listing(plugin.root, files := list_tree(plugin.root))
        release = Release(
            tree=holder.name,
            digest=listing_digest(files),
            time=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            version=(plugin.manifest.version or "")[:100].encode(errors="replace").decode() or None,
            ref=source.ref,
            commit=fetched.commit,
            fetched_from=fetched.source.text if fetched.source.is_listed else None,
        )
        left_out = tree.left_out | {
            os.path.relpath(path, fetched.folder): why
            for path, why in fetched.left_out.items()
            if is_within(path, fetched.folder)
        }
        installed = InstalledPlugin(name, recorded_as or source.text, release)
        return StagedPlugin(plugin, installed, files, tree.size, left_out)

    def _receive(self, source: InstallSource, tree: TreeWriter) -> str | None:
        """Return the commit, if it has one."""
        if HIDDEN_QUERY in source.location and not source.private:
            message = "its URL had a query, which was not kept since it may be a credential"
            raise InstallError(f"{message}. Give the same URL to `plugsup install` again")
        if source.kind == "git" or not source.is_local:
            self._budget.tell(f"Fetching {source.location}")
        if source.kind == "git":
            from supervisor.install.git import export_commit

            roots = {key: root for root, key in self._config.key_by_root.items()}
            # Not our PATH as it stands: a plugin may be able to write to a folder on it.
            path = Planner(self._places, roots, os.environ).toolchains.path
            return export_commit(source, self._scratch, list(path), tree, self._budget)
        from supervisor.install.archive import unpack

        file = source.location
        if not source.is_local:
            from supervisor.install.download import download

            download(source, file := os.path.join(self._scratch, "archive"), self._budget)
        unpack(file, tree)
        return None

    def _listed(self, fetched: FetchedSource) -> MarketplaceEntry:
        wanted, marketplace = fetched.source.plugin, self.marketplace(fetched)
        if marketplace is None:
            raise InstallError(
                f"{fetched.source.location} is no marketplace, to take {wanted} from"
            )
        listed = next((each for each in marketplace.plugins if each.name == wanted), None)
        if listed is None:
            raise InstallError(f"the marketplace lists no {wanted}. Leave out --plugin to see all")
        if listed.problem:
            raise InstallError(f"{wanted} cannot be installed: {listed.problem}")
        return listed

    def _follow(self, listed: MarketplaceEntry, market: FetchedSource) -> FetchedSource:
        if listed.url:
            ref = listed.commit or listed.ref
            there = self.fetch(marketplace_source(listed.url, ref, listed.subfolder, market.source))
            return evolve(there, name=listed.name)
        if not _holds(market.folder, listed.subfolder):
            raise InstallError(f"the folder of {listed.name} is not inside its marketplace")
        folder = os.path.realpath(os.path.join(market.folder, listed.subfolder))
        return evolve(market, folder=folder, name=listed.name)

    def _check_outside(self, folder: str) -> None:
        ours = (self._places.state, *self._places.private, os.path.expanduser("~"))
        for inner in map(os.path.realpath, ours):
            if is_within(inner, folder):
                message = f"{folder} contains {inner}, which no plugin may read"
                raise InstallError(f"{message}. Move the plugin into a folder of its own")

    def _require(self, folder: str) -> Plugin:
        if isinstance(plugin := self._config.load_plugin(folder), Rejection):
            hint = " If it is in a subfolder, add --subdir." * (plugin.rule == "manifest-missing")
            message = plugin.message.replace(folder, "the source")
            raise InstallError(f"that is no usable plugin: {message}{hint}")
        return plugin


@contextmanager
def open_staging_area(config: Config, budget: InstallBudget) -> Iterator[StagingArea]:
    """It is in the state folder, so that a tree reaches its place by a rename."""
    with explained_os_errors(), temp_folder(find_host_paths(config)) as scratch:
        yield StagingArea(scratch, config, budget)


def _holds(top: str, subdir: str) -> bool:
    """A clone's .git is no part of it: that is the user's, and can hold their credentials."""
    real = os.path.realpath(os.path.join(top, subdir))
    steps = os.path.relpath(real, top).lower().split("/")
    return is_within(real, top) and os.path.isdir(real) and ".git" not in steps


def _is_at_root(listed: MarketplaceEntry) -> bool:
    return not (listed.url or listed.subfolder or listed.problem)


def _unwrapped(top: str) -> str:
    """Most archives hold one folder, with everything in it."""
    names = set(os.listdir(top)) - {"__MACOSX", ".DS_Store"}
    if len(names) == 1 and not (name := names.pop()).startswith(".") and _holds(top, name):
        return os.path.realpath(os.path.join(top, name))
    return top
