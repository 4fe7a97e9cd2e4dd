"""Name wrappers and their secrets without taking anyone's name, and install them."""

import itertools
import json
import os
import re
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from attrs import evolve

from supervisor.bundle.manifest import SCHEMA
from supervisor.durable import locked
from supervisor.importer.plugin_plan import SERVER_NAME, PluginPlan, strictest_rules
from supervisor.importer.proposals import is_covered
from supervisor.importer.values import HOLE, CannotImportError
from supervisor.importer.wrapper import ServerWrapper
from supervisor.install import install_generated
from supervisor.install.os_errors import explained_os_errors
from supervisor.settings import PluginSettings, secrets_named_in_text
from supervisor.store import Config, SecretError, SecretStore
from supervisor.store.bundled import bundled_names
from supervisor.store.grants import Grant, list_grants
from supervisor.store.installed import GENERATED_PREFIX, InstalledPlugin, real_state_path
from supervisor.store.integrity import describe_tree_change

MAX_RULES = 200


class ImportPlanner:
    def __init__(self, config: Config) -> None:
        self.adoptions: list[PluginPlan] = []
        self.config = config
        # With no environment: a name counts as taken, or as set, only if the store has it.
        self._store = SecretStore(real_state_path(), {})
        self._stored = set(self._store.locations())
        entries = [*config.plugins.values(), *config.uninstalled.values()]
        self._spoken_for = {name for entry in entries for name in _named(entry)}
        self._installed = {each.name: each for each in config.installed.values()}

    def plan(self, wrapper: ServerWrapper) -> PluginPlan:
        """The same server comes to the same plugin, and another never takes that one's place."""
        rules = wrapper.tools
        patterns = [*(rules.allow or ()), *rules.ask, *rules.deny]
        if len(patterns) > MAX_RULES or not all(0 < len(each) <= 200 for each in patterns):
            raise CannotImportError(
                f"its tool lists need up to {MAX_RULES} names of up to 200 characters"
            )
        for each in self.adoptions:
            if (each.wrapper.label, each.wrapper.moved) == (wrapper.label, wrapper.moved):
                each.wrapper = evolve(
                    each.wrapper, tools=strictest_rules(each.wrapper.tools, rules)
                )
                return each
        for name, installed in self._installed.items():
            if installed.source == f"{GENERATED_PREFIX}{name} {wrapper.label}":
                known = self._named(name, f"{name} {wrapper.label}", wrapper)
                if self._has_its_credentials(known):
                    return self._planned(known)
        config = self.config
        taken = {*config.plugins, *config.damaged, *self._installed, *bundled_names()}
        taken |= {os.path.basename(root) for root in config.key_by_root}
        taken |= {each.name for each in self.adoptions}
        name = next(
            each
            for each in _numbered(plugin_name(wrapper.name))
            if each not in taken
            # An entry that waits for a plugin of this name has grants that were meant for another.
            and (each not in config.uninstalled or each in config.sources)
        )
        return self._planned(self._named(name, f"{name} {wrapper.label}", wrapper))

    def plan_as(self, name: str, wrapper: ServerWrapper, given: Sequence[Grant]) -> PluginPlan:
        """The user chose the name, and may be giving the same package new arguments."""
        adoption = self._named(name, f"{name} {wrapper.package}", wrapper)
        has = [*given, *list_grants(adoption.settings or PluginSettings())]
        has = [g._replace(entry=os.path.realpath(os.path.expanduser(g.entry))) for g in has] + has
        adoption.wrapper = evolve(
            wrapper,
            proposed=tuple(each for each in wrapper.proposed if not is_covered(each, has)),
            withheld={g: why for g, why in wrapper.withheld.items() if not is_covered(g, has)},
        )
        adoption.settings = None
        return self._planned(adoption)

    def is_set(self, secret: str) -> bool:
        return secret in self._stored

    @explained_os_errors()
    def install(self, adoption: PluginPlan, accepted: Sequence[Grant]) -> InstalledPlugin:
        """The secrets go first: a kill in between leaves some that are unused."""
        with locked(real_state_path(), "import.lock"):
            for key, value in adoption.wrapper.moved.items():
                if (name := adoption.secrets["moved", key]) not in self._store.locations():
                    self._store.set(name, value)
                elif not self._is(name, value):
                    raise CannotImportError(f"the secret {name} was set meanwhile. Try again")
        name, grants = adoption.name, [*adoption.given, *accepted]
        if adoption.settings and not grants and not describe_tree_change(self._installed[name]):
            return self._installed[name]
        files = {
            "plugin.json": {"$schema": SCHEMA, "name": name},
            "mcp.json": {
                "$schema": SCHEMA.replace("plugin.schema", "mcp.schema"),
                "mcpServers": {SERVER_NAME: adoption.wrapper.entry},
            },
        }
        with tempfile.TemporaryDirectory(prefix="plugsup-") as folder:
            for file, content in files.items():
                Path(folder, file).write_text(json.dumps(content, indent=2) + "\n")
            return install_generated(folder, adoption.label, self.config.file, grants)

    def _planned(self, adoption: PluginPlan) -> PluginPlan:
        self.adoptions.append(adoption)
        self._spoken_for |= set(adoption.secrets.values())
        return adoption

    def _named(self, name: str, label: str, wrapper: ServerWrapper) -> PluginPlan:
        installed, config = self._installed.get(name), self.config
        is_there = installed and installed.source == GENERATED_PREFIX + label
        settings = config.settings_for(installed.root) if installed and is_there else None
        # A plugin that was removed has left its entry, which it finds again.
        left = [
            v
            for k, v in config.uninstalled.items()
            if config.sources.get(k) == GENERATED_PREFIX + label
        ]
        own = {secret for entry in filter(None, [settings, *left]) for secret in _named(entry)}
        adoption = PluginPlan(name, label, wrapper, settings)
        for kind, key in dict.fromkeys(HOLE.findall("".join(wrapper.templates.values()))):
            # A dot is in no variable's name, so a reference in a client's file never means these.
            stem = f"{name}.{re.sub(r'[^A-Za-z0-9_-]', '_', key[:48])}"
            value = wrapper.moved[key] if kind == "moved" else None
            free = (
                each
                for each in _numbered(stem)
                if each not in adoption.secrets.values() and self._is_free(each, value, own)
            )
            adoption.secrets[kind, key] = key if kind == "shared" else next(free)
        return adoption

    def _is_free(self, name: str, value: str | None, own: set[str]) -> bool:
        if name in self._spoken_for - own:
            return False
        if name not in self._stored:
            return True
        return name in own if value is None else self._is(name, value)

    def _is(self, name: str, value: str) -> bool:
        with suppress(SecretError):
            return self._store.find(name) == value
        return False

    def _has_its_credentials(self, adoption: PluginPlan) -> bool:
        """With other credentials, the same command is another account."""
        own = _named(adoption.settings or PluginSettings())
        if any(each.name == adoption.name for each in self.adoptions):
            return False
        return own >= set(adoption.secrets_of("moved"))


def plugin_name(name: str) -> str:
    plain = unicodedata.normalize("NFKD", name[-200:]).encode("ascii", "ignore").decode()
    # A registry's name, such as io.github.someone/notes, ends with the part that people use.
    words = re.findall("[a-z0-9]+", plain.rstrip("/").rpartition("/")[2].lower())
    return "-".join(words)[:40].rstrip("-") or "server"


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def _named(entry: PluginSettings) -> set[str]:
    texts = [text for table in (entry.env, *entry.headers.values()) for text in table.values()]
    return {*entry.secrets, *(name for text in texts for name in secrets_named_in_text(text))}
