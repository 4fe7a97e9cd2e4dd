"""The way of one release: show it, get consent, prepare it, make it current."""

from collections.abc import Callable
from contextlib import closing

from attrs import asdict, define, evolve

from supervisor.bundle import Plugin
from supervisor.bundle.marketplace import Marketplace
from supervisor.install import changes
from supervisor.install.budget import InstallBudget
from supervisor.install.callbacks import UserCallbacks
from supervisor.install.packages import lacks_packages, prepare_plugin
from supervisor.install.preview import JsonReport, preview_report, release_report
from supervisor.install.source import InstallSource, recorded_source
from supervisor.install.staging import StagedPlugin, open_staging_area
from supervisor.settings import PluginSettings
from supervisor.store.config import Config, open_config
from supervisor.store.editing import key_for_source
from supervisor.store.installed import (
    GENERATED_PREFIX,
    InstalledPlugin,
    InstallError,
    current_install,
    read_record,
)
from supervisor.store.integrity import (
    TreeVerifier,
    describe_tree_change,
    diff_listings,
    saved_listing,
)

_EVENTS = {"installed": "install", "updated": "update", "rolled_back": "rollback"}


@define
class Installer:
    config: Config
    budget: InstallBudget
    user: UserCallbacks
    # Takes an offer, and the release that it would replace.
    show: Callable[[JsonReport, Plugin | None], None]
    # Takes a question about an offer, and raises unless the user agrees.
    ask: Callable[[str, JsonReport], None]
    prepares: bool

    def install(self, source: InstallSource, choose: Callable[[Marketplace], str]) -> JsonReport:
        with open_staging_area(self.config, self.budget) as stage:
            fetched = stage.fetch(source)
            if not source.plugin and (marketplace := stage.marketplace(fetched)):
                fetched = evolve(fetched, source=evolve(source, plugin=choose(marketplace)))
            facts = self._put(stage.stage(fetched))
        return self._complete(facts) if facts["outcome"] == "unchanged" else facts

    def updatable(self) -> list[str]:
        installed = self.config.installed.values()
        return [each.name for each in installed if not each.source.startswith(GENERATED_PREFIX)]

    def update(self, name: str, ref: str | None) -> JsonReport:
        old = _require(name)
        if old.source.startswith(GENERATED_PREFIX):
            remedy = f"For newer packages, run `plugsup prepare {name} --update`"
            raise InstallError(f"plugsup wrote it, so it has no source to update from. {remedy}")
        with open_staging_area(self.config, self.budget) as stage:
            source = recorded_source(old.source, ref or old.release.ref)
            return self._put(stage.stage(stage.fetch(source), old.source))

    def roll_back(self, name: str) -> JsonReport:
        """It was accepted once, so nothing is asked."""
        old, found = _require(name), read_record(name)
        if not (found and found.previous):
            raise InstallError("it has no earlier release to go back to")
        with closing(TreeVerifier(new := evolve(old, release=found.previous))) as seal:
            if change := seal.describe_change():
                raise InstallError(f"the earlier release has been changed since: {change}")
            if not (plugin := self._load(new)):
                raise InstallError(f"the earlier release does not load: plugsup check {new.root}")
            was = None if describe_tree_change(old) else self._load(old)
            facts = preview_report(plugin, new, self._settings(new), was)
            facts["replaces"] = release_report(old.release)
            return facts | self._switch(new, old, was, "rolled_back")

    def _put(self, staged: StagedPlugin) -> JsonReport:
        new = staged.installed
        changes.check_name_free(new.name, new.source, self.config)
        old = current_install(read_record(new.name))
        is_intact = old is not None and describe_tree_change(old) is None
        was = self._load(old) if old and is_intact else None
        facts = preview_report(staged.plugin, new, self._settings(new), was) | {
            "files": sum(each != "folder" for each in staged.files.values()),
            "bytes": staged.size,
            "changes": diff_listings(saved_listing(old.root), staged.files) if old else {},
            "left_out": staged.left_out,
            "replaces": old and release_report(old.release),
        }
        if old and is_intact and old.release.digest == new.release.digest:
            # The same files may stand under another ref, which later updates are to follow.
            release = evolve(new.release, tree=old.release.tree, time=old.release.time)
            if release.ref != old.release.ref:
                ref = release.ref or "HEAD"
                self.user.tell(f"{new.name} has the same files at {ref}, which is not its ref.")
                self.ask(f"Follow {ref} from now on?", facts)
            if release != old.release:
                changes.make_current(evolve(old, release=release), old, self.config)
            return facts | {"outcome": "unchanged", "path": old.root, "prepared": []}
        self.show(facts, was)
        self.ask(f"{'Update' if old else 'Install'} {new.name}?", facts)
        with changes.tree_in_place(staged):
            return facts | self._switch(new, old, was, "updated" if old else "installed")

    def _complete(self, facts: JsonReport) -> JsonReport:
        """Its files went in before, but its packages may not have."""
        installed = _require(facts["name"])
        plugin = self._load(installed)
        if not (self.prepares and plugin and lacks_packages(plugin, self._settings(installed))):
            return facts
        self.user.tell(f"{installed.name} is installed, and its packages are yet to be fetched.")
        self.ask("Fetch them?", facts)
        return facts | {"prepared": self._prepare(installed, None)}

    def _switch(
        self, new: InstalledPlugin, old: InstalledPlugin | None, was: Plugin | None, outcome: str
    ) -> JsonReport:
        """What works is not replaced by what cannot start. With nothing to lose, it goes in."""
        prepared = self._prepare(new, was) if old else []
        if any(each["state"] == "failed" for each in prepared):
            raise InstallError("nothing was changed. To go on without packages, add --no-prepare")
        changes.make_current(new, old, self.config)
        self.config = open_config(self.config.file)
        origin = {"source": new.source, "commit": new.release.commit, "digest": new.release.digest}
        self.user.record(self.config, _EVENTS[outcome], new.root, **origin)
        prepared = prepared if old else self._prepare(new, None)
        return {"outcome": outcome, "path": new.root, "prepared": prepared}

    def _prepare(self, new: InstalledPlugin, was: Plugin | None) -> list[JsonReport]:
        if not (self.prepares and (plugin := self._load(new))):
            return []
        outcomes = prepare_plugin(plugin, self._settings(new), self.config, self.user, beside=was)
        return list(map(asdict, outcomes))

    def _settings(self, new: InstalledPlugin) -> PluginSettings:
        """What it will have: the config may hold an entry for it already."""
        key = key_for_source(self.config, new.source, new.name) or ""
        return (self.config.plugins | self.config.uninstalled).get(key, PluginSettings())

    def _load(self, installed: InstalledPlugin) -> Plugin | None:
        found = self.config.load_plugin(installed.root)
        return found if isinstance(found, Plugin) else None


def _require(name: str) -> InstalledPlugin:
    if found := current_install(read_record(name)):
        return found
    raise InstallError("it is not installed. `plugsup list` shows what is")
