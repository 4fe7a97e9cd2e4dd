"""Plan generated plugins, with unused names for them and their secrets, and install them."""

import itertools
import json
import os
import re
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from supervisor.bundle import StdioServer
from supervisor.bundle.extensions import NAMESPACE
from supervisor.bundle.manifest import SCHEMA
from supervisor.durable import locked
from supervisor.importer.values import SECRET_MARKER, CannotImportError
from supervisor.importer.wrapper import ServerWrapper
from supervisor.install.installer import install_generated
from supervisor.install.os_errors import explained_os_errors
from supervisor.install.profile_match import named_profile
from supervisor.install.profile_offer import (
    ProfileAdvisor,
    ProfileOffer,
    declined_offer,
    held_grants,
    is_covered,
)
from supervisor.layout import is_bundled
from supervisor.settings import PluginSettings, ToolRules, secrets_named_in_text
from supervisor.store import Config, SecretError, SecretStore
from supervisor.store.bundled import bundled_names
from supervisor.store.grants import Grant, list_grants
from supervisor.store.installed import GENERATED_PREFIX, InstalledPlugin, real_state_path
from supervisor.store.integrity import describe_tree_change

# The generated plugin's one server.
SERVER_NAME = "server"
MAX_TIMEOUT = 3600
MAX_RULES = 200


class PluginPlan(Struct):
    """A plugin that is to be installed, or already is. Several clients' entries may lead to it.

    label     stands for its source, to which its grants and data belong
    settings  its present settings, if it is installed
    secrets   the store's name for each marker, by the marker's kind and key
    offer     what its package's profile proposes
    is_typed  whether the user typed its command, and so chose each secret that it names
    """

    name: str
    label: str
    wrapper: ServerWrapper
    settings: PluginSettings | None
    secrets: dict[tuple[str, str], str] = {}
    offer: ProfileOffer = field(default_factory=ProfileOffer)
    is_typed: bool = False

    def with_placeholders(self, text: str) -> str:
        """Put a `{{cred:NAME}}` in each marker's place."""
        return SECRET_MARKER.sub(lambda m: "{{cred:" + self.secrets[m[1], m[2]] + "}}", text)

    @property
    def argument_secrets(self) -> list[str]:
        markers = SECRET_MARKER.findall("".join(self.wrapper.entry.get("args", ())))
        return list(dict.fromkeys(self.secrets[marker] for marker in markers))

    def secrets_of(self, wanted_kind: str) -> list[str]:
        return [name for (kind, _), name in self.secrets.items() if kind == wanted_kind]

    @property
    def proposed(self) -> list[Grant]:
        """The grants that it lacks and that need consent, among them the user's own secrets."""
        guessed = [g for g in self.wrapper.proposed if not is_covered(g, self.offer.proposed)]
        grants = [*guessed, *self._secret_grants(shared=True)]
        return [*(grant for grant in grants if not self._holds(grant)), *self.offer.proposed]

    @property
    def given(self) -> list[Grant]:
        """The grants that need no consent: its own secrets, its time limits and its tool rules."""
        before = self.settings or PluginSettings()
        tools = _strictest_rules(before.tools, self.wrapper.tools)
        grants = [] if self.settings else self._secret_grants(shared=False)
        for key in ("allow", "ask", "deny"):
            if (patterns := getattr(tools, key)) != getattr(before.tools, key):
                grants += [Grant("tools", key, pattern) for pattern in patterns or [""]]
        for key, seconds in self.wrapper.timeouts.items():
            if not self.settings and seconds > getattr(before, key):
                grants.append(Grant(key, str(round(min(seconds, MAX_TIMEOUT)))))
        return grants

    def _holds(self, grant: Grant) -> bool:
        if grant.key == "headers":
            grant = Grant(grant.key, grant.entry, grant.value.partition(":")[0])
        return grant in list_grants(self.settings or PluginSettings())

    def _secret_grants(self, *, shared: bool) -> list[Grant]:
        """The grants that give it the secrets that are shared, or the others."""
        grants, is_env = [], self.wrapper.grant_key == "env"
        for name, template in self.wrapper.templates.items():
            if ("\0shared:" in template) == shared:
                text = self.with_placeholders(template)
                header = Grant("headers", SERVER_NAME, f"{name}: {text}")
                grants.append(Grant("env", name, text) if is_env else header)
        users_own = [] if self.is_typed else self.secrets_of("shared")
        names = [name for name in self.argument_secrets if (name in users_own) == shared]
        grants += [Grant("argument_secrets", name) for name in names]
        return grants


def _strictest_rules(one: ToolRules, other: ToolRules) -> ToolRules:
    allow = other.allow if one.allow is None or one.allow == ("*",) else one.allow
    if allow is not None and other.allow is not None and "*" not in other.allow:
        allow = tuple(pattern for pattern in allow if pattern in other.allow)
    ask, deny = dict.fromkeys(one.ask + other.ask), dict.fromkeys(one.deny + other.deny)
    return ToolRules(allow=allow, ask=tuple(ask), deny=tuple(deny))


class ImportPlanner:
    """Collects the `plans` of one import, so that they clash with nothing stored or planned."""

    def __init__(self, config: Config) -> None:
        self.plans: list[PluginPlan] = []
        self.config = config
        self.profiles = ProfileAdvisor(config)
        # With no environment: a name counts as taken, or as set, only if the store has it.
        self._store = SecretStore(real_state_path(), {})
        self.stored_secrets = set(self._store.locations())
        entries = [*config.plugins.values(), *config.uninstalled.values()]
        self._used_secrets = {name for entry in entries for name in _secrets_used_by(entry)}
        self._installed = {plugin.name: plugin for plugin in config.installed.values()}

    def plan(self, wrapper: ServerWrapper) -> PluginPlan:
        """Plan a plugin for an imported server.

        A server that is planned or installed already gets that same plugin. Any other gets a free
        name, so that it never takes another's place.
        """
        rules, config = wrapper.tools, self.config
        patterns = [*(rules.allow or ()), *rules.ask, *rules.deny]
        if len(patterns) > MAX_RULES or not all(0 < len(pattern) <= 200 for pattern in patterns):
            raise CannotImportError(f"its tool lists may have {MAX_RULES} names of 200 characters")
        for plan in self.plans:
            if (plan.wrapper.label, plan.wrapper.moved) == (wrapper.label, wrapper.moved):
                tools = _strictest_rules(plan.wrapper.tools, rules)
                plan.wrapper = replace(plan.wrapper, tools=tools)
                return plan
        planned = {plan.name for plan in self.plans}
        for name, installed in self._installed.items():
            if installed.source == f"{GENERATED_PREFIX}{name} {wrapper.label}":
                plan = self._draft(name, f"{name} {wrapper.label}", wrapper)
                # With other credentials, the same command is another account.
                own_secrets = _secrets_used_by(plan.settings or PluginSettings())
                if name not in planned and own_secrets >= set(plan.secrets_of("moved")):
                    return self._add(plan)
        taken = {*planned, *config.damaged, *self._installed}
        for root, key in config.key_by_root.items():
            if not is_bundled(root):
                taken |= {key, os.path.basename(root)}
        if wrapper.is_untrusted:
            taken.update(bundled_names())
        # An entry that waits for a plugin of its name has grants that were meant for another.
        taken |= config.uninstalled.keys() - config.sources.keys()
        name = next(name for name in _numbered(plugin_name(wrapper.name)) if name not in taken)
        return self._add(self._draft(name, f"{name} {wrapper.label}", wrapper))

    def plan_as(self, name: str, wrapper: ServerWrapper, given: Sequence[Grant]) -> PluginPlan:
        """Plan a plugin under the user's own name, which may give an installed one new arguments.

        What `given` or its present grants cover is not proposed again.
        """
        plan = self._draft(name, f"{name} {wrapper.package}", wrapper)
        held = held_grants(plan.settings or PluginSettings(), given)
        proposed = tuple(grant for grant in wrapper.proposed if not is_covered(grant, held))
        withheld = {g: reason for g, reason in wrapper.withheld.items() if not is_covered(g, held)}
        plan.wrapper, plan.settings = replace(wrapper, proposed=proposed, withheld=withheld), None
        plan.is_typed = True
        return self._add(plan, given)

    @explained_os_errors()
    def install(self, plan: PluginPlan, accepted: Sequence[Grant]) -> InstalledPlugin:
        """Store the plan's secrets, then install its plugin with the `accepted` grants.

        In that order, a kill in between only leaves some unused secrets.
        """
        with locked(real_state_path(), "import.lock"):
            for key, value in plan.wrapper.moved.items():
                if (name := plan.secrets["moved", key]) not in self._store.locations():
                    self._store.set(name, value)
                elif not self._has_value(name, value):
                    raise CannotImportError(f"the secret {name} was set meanwhile. Try again")
        for grant in accepted:
            if kind := plan.wrapper.missing.get(grant):
                _create(Path(grant.entry), kind)
        name, grants = plan.name, [*plan.given, *accepted]
        if plan.settings and not grants and not describe_tree_change(self._installed[name]):
            return self._installed[name]
        entry, ours = dict(plan.wrapper.entry), {NAMESPACE: {"placeholders": True}}
        if "args" in entry:
            entry["args"] = list(map(plan.with_placeholders, entry["args"]))
        files = {
            "plugin.json": {"$schema": SCHEMA, "name": name, "extensions": ours},
            "mcp.json": {
                "$schema": SCHEMA.replace("plugin.schema", "mcp.schema"),
                "mcpServers": {SERVER_NAME: entry},
            },
        }
        with tempfile.TemporaryDirectory(prefix="plugsup-") as folder:
            for file, content in files.items():
                Path(folder, file).write_text(json.dumps(content, indent=2) + "\n")
            return install_generated(
                folder, plan.label, self.config.file, grants, plan.offer.outdated
            )

    def _add(self, plan: PluginPlan, given: Sequence[Grant] = ()) -> PluginPlan:
        plan.offer = self._offer(plan, given)
        self.plans.append(plan)
        self._used_secrets |= set(plan.secrets.values())
        return plan

    def _offer(self, plan: PluginPlan, given: Sequence[Grant]) -> ProfileOffer:
        entry = plan.wrapper.entry
        if "command" not in entry:
            return ProfileOffer()
        env = {**entry["env"], **plan.wrapper.templates}
        env.pop("PATH", None)  # We set it, to keep the user's own Node.
        server = StdioServer(SERVER_NAME, entry["command"], tuple(entry["args"]), env)
        if plan.wrapper.is_untrusted and (profile := named_profile(server, self.profiles.library)):
            return declined_offer(profile, "a project's file gets none. Use `plugsup add`")
        given = [*given, *plan.given]
        return self.profiles.for_server(
            server, self._entry_of(plan.label) or PluginSettings(), given
        )

    def _entry_of(self, label: str) -> PluginSettings | None:
        """A source's entry in the config. A plugin that was removed has left its entry there."""
        entries, source = self.config.plugins | self.config.uninstalled, GENERATED_PREFIX + label
        return next(
            (entries[key] for key, each in self.config.sources.items() if each == source), None
        )

    def _draft(self, name: str, label: str, wrapper: ServerWrapper) -> PluginPlan:
        """Make a plan under this name, and choose the store's name for each of its secrets."""
        config, source, settings = self.config, GENERATED_PREFIX + label, None
        if (installed := self._installed.get(name)) and installed.source == source:
            settings = config.settings_for(installed.root)
        own_secrets = _secrets_used_by(self._entry_of(label) or PluginSettings())
        plan = PluginPlan(name, label, wrapper, settings)
        texts = *wrapper.templates.values(), *wrapper.entry.get("args", ())
        for kind, key in dict.fromkeys(SECRET_MARKER.findall("".join(texts))):
            # A dot is in no variable's name, so a reference in a client's file never means these.
            stem = f"{name}.{re.sub(r'[^A-Za-z0-9_-]', '_', key[:48])}"
            value = wrapper.moved[key] if kind == "moved" else None
            unused = (secret for secret in _numbered(stem) if secret not in plan.secrets.values())
            free = (secret for secret in unused if self._is_free(secret, value, own_secrets))
            plan.secrets[kind, key] = key if kind == "shared" else next(free)
        return plan

    def _is_free(self, name: str, value: str | None, own_secrets: set[str]) -> bool:
        """Whether a plugin may use this secret's name: for `value`, or else for one to be set."""
        if name in self._used_secrets - own_secrets:
            return False
        if name not in self.stored_secrets:
            return True
        return name in own_secrets if value is None else self._has_value(name, value)

    def _has_value(self, name: str, value: str) -> bool:
        with suppress(SecretError):
            return self._store.find(name) == value
        return False


def plugin_name(name: str) -> str:
    """Reduce a server's name to a valid plugin name."""
    plain = unicodedata.normalize("NFKD", name[-200:]).encode("ascii", "ignore").decode()
    # A registry's name, such as io.github.someone/notes, ends with the part that people use.
    words = re.findall("[a-z0-9]+", plain.rstrip("/").rpartition("/")[2].lower())
    return "-".join(words)[:40].rstrip("-") or "server"


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def _secrets_used_by(entry: PluginSettings) -> set[str]:
    texts = [text for table in (entry.env, *entry.headers.values()) for text in table.values()]
    return {*entry.secrets, *entry.argument_secrets}.union(*map(secrets_named_in_text, texts))


def _create(path: Path, kind: str) -> None:
    """Make an empty "file" or "folder", unless it has appeared meanwhile."""
    (path if kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
