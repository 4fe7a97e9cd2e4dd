"""The way of one release: show it, get consent, prepare it, make it current."""

from contextlib import AbstractContextManager, closing
from typing import Any

import attrs
import click

from supervisor.bundle import Plugin
from supervisor.cli.choosing import record, require_consent
from supervisor.cli.offer import offer, release_facts, show
from supervisor.cli.prepare import prepare_plugin
from supervisor.cli.printing import say, say_json
from supervisor.install import InstallError, ledger
from supervisor.install.budget import Budget
from supervisor.install.source import recorded_source
from supervisor.install.staging import Stage, Staged, open_stage
from supervisor.kernel import PluginSettings
from supervisor.quota import parse_size
from supervisor.store.config import open_config
from supervisor.store.editing import key_of
from supervisor.store.installed import GENERATED, Installed, current_of, read_record
from supervisor.store.seal import Seal, change_in, differences, saved_listing

Facts = dict[str, Any]


class Installer:
    def __init__(
        self,
        config: str | None,
        yes: bool,
        as_json: bool,
        no_prepare: bool,
        max_size: str,
        timeout: float,
    ) -> None:
        try:
            size = parse_size(max_size)
        except ValueError:
            raise click.UsageError("--max-size takes a size such as 500M or 2G.") from None
        self._budget = Budget(size, timeout, tell=lambda news: say(news, err=True))
        ledger.tidy()
        self._config = open_config(config)
        self._yes, self._as_json, self._prepares = yes, as_json, not no_prepare

    def stage(self) -> AbstractContextManager[Stage]:
        return open_stage(self._config, self._budget)

    def updatable(self) -> list[str]:
        installed = self._config.installed.values()
        return [each.name for each in installed if not each.source.startswith(GENERATED)]

    def update(self, name: str, ref: str | None) -> Facts:
        old = _require(name)
        if old.source.startswith(GENERATED):
            remedy = f"For newer packages, run `plugsup prepare {name} --update`"
            raise InstallError(f"plugsup wrote it, so it has no source to update from. {remedy}")
        with self.stage() as stage:
            source = recorded_source(old.source, ref or old.release.ref)
            return self.put(stage.stage(stage.fetch(source), old.source))

    def put(self, staged: Staged) -> Facts:
        new = staged.installed
        ledger.check_free(new.name, new.source, self._config)
        old = current_of(read_record(new.name))
        is_intact = old is not None and change_in(old) is None
        was = self._load(old) if old and is_intact else None
        facts = offer(staged.plugin, new, self._settings(new), was) | {
            "files": sum(each != "folder" for each in staged.files.values()),
            "bytes": staged.size,
            "changes": differences(saved_listing(old.root), staged.files) if old else {},
            "left_out": staged.left_out,
            "replaces": old and release_facts(old.release),
        }
        if old and is_intact and old.release.digest == new.release.digest:
            # The same files may stand under another ref, which later updates are to follow.
            release = attrs.evolve(new.release, tree=old.release.tree, time=old.release.time)
            if release.ref != old.release.ref:
                self._ask(f"Follow {release.ref or 'HEAD'} from now on?", facts)
            if release != old.release:
                ledger.make_current(attrs.evolve(old, release=release), old, self._config)
            return facts | {"outcome": "unchanged", "path": old.root, "prepared": []}
        show(facts, was, self._as_json)
        self._ask(f"{'Update' if old else 'Install'} {new.name}?", facts)
        with ledger.placed(staged):
            return facts | self._switch(new, old, "updated" if old else "installed")

    def roll_back(self, name: str) -> Facts:
        """It was accepted once, so nothing is asked."""
        old, found = _require(name), read_record(name)
        if not (found and found.previous):
            raise InstallError("it has no earlier release to go back to")
        with closing(Seal(new := attrs.evolve(old, release=found.previous))) as seal:
            if change := seal.change():
                raise InstallError(f"the earlier release has been changed since: {change}")
            if not (plugin := self._load(new)):
                raise InstallError(f"the earlier release does not load: plugsup check {new.root}")
            facts = offer(plugin, new, self._settings(new), self._load(old))
            facts["replaces"] = release_facts(old.release)
            return facts | self._switch(new, old, "rolled_back")

    def _ask(self, question: str, facts: Facts) -> None:
        try:
            require_consent(question, self._yes)
        except click.ClickException:
            if self._as_json:
                say_json(facts | {"outcome": "declined", "path": None, "prepared": []})
            raise

    def _switch(self, new: Installed, old: Installed | None, outcome: str) -> Facts:
        """What works is not replaced by what cannot start. With nothing to lose, it goes in."""
        prepared = self._prepare(new) if old else []
        if any(each["state"] == "failed" for each in prepared):
            raise InstallError("nothing was changed. To go on without packages, add --no-prepare")
        ledger.make_current(new, old, self._config)
        self._config = open_config(self._config.file)
        event = {"installed": "install", "updated": "update", "rolled_back": "rollback"}[outcome]
        origin = {"source": new.source, "commit": new.release.commit, "digest": new.release.digest}
        record(self._config, event, new.root, **origin)
        prepared = prepared if old else self._prepare(new)
        return {"outcome": outcome, "path": new.root, "prepared": prepared}

    def _prepare(self, new: Installed) -> list[Facts]:
        if not (self._prepares and (plugin := self._load(new))):
            return []
        outcomes = prepare_plugin(plugin, self._config, settings=self._settings(new))
        return [attrs.asdict(each) for each in outcomes]

    def _settings(self, new: Installed) -> PluginSettings:
        """What it will have: the config may hold an entry for it already."""
        key = key_of(self._config, new.source, new.name) or ""
        return (self._config.plugins | self._config.dormant).get(key, PluginSettings())

    def _load(self, installed: Installed) -> Plugin | None:
        found = self._config.load_plugin(installed.root)
        return found if isinstance(found, Plugin) else None


def _require(name: str) -> Installed:
    if found := current_of(read_record(name)):
        return found
    raise InstallError("it is not installed. `plugsup list` shows what is")
