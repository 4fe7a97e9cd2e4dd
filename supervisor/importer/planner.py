"""Plan generated plugins, with unused names for them and their secrets, and install them."""

import itertools
import json
import os
import re
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from supervisor.bundle import Plugin, RemoteServer, StdioServer
from supervisor.bundle.extensions import NAMESPACE
from supervisor.bundle.manifest import SCHEMA
from supervisor.durable import locked
from supervisor.importer.values import SECRET_MARKER, CannotImportError
from supervisor.importer.wrapper import ServerWrapper
from supervisor.install.installer import GeneratedPlugin, install_all_generated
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
# Most clients wait a minute for a call, so a limit up to that says nothing about the server.
USUAL_CALL_TIMEOUT, MAX_TIMEOUT = 60, 24 * 3600
MAX_RULES = 200


class PluginPlan(Struct):
    """A plugin that is to be installed, or already is. Several clients' entries may lead to it.

    label     stands for its source, to which its grants and data belong
    settings  its present settings, if it is installed
    secrets   the store's name for each marker, by the marker's kind and key
    offer     what its package's profile proposes
    is_typed  whether the user typed its command, and so chose each secret that it names
    copied    the user's own secrets that only our environment has, which are to be stored

    With `is_moving`, it is to replace its clients' entries. With `lacks_profile`, its package
    is known to need grants, and they are not proposed.
    """

    name: str
    label: str
    wrapper: ServerWrapper
    settings: PluginSettings | None
    secrets: dict[tuple[str, str], str] = {}
    offer: ProfileOffer = field(default_factory=ProfileOffer)
    is_typed: bool = False
    is_moving: bool = False
    copied: list[str] = []
    lacks_profile: bool = False

    @property
    def projects(self) -> list[str]:
        """The projects that alone will be offered it. None that has it now loses it."""
        held, wanted = self.settings.projects if self.settings else None, self.wrapper.projects
        return list(wanted if held is None else _wider_projects(held, wanted))

    def set_transport(self, transport: str) -> None:
        """Change a remote server's transport. Its label, and so its grants, stay."""
        self.wrapper = replace(self.wrapper, entry={**self.wrapper.entry, "type": transport})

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
        """The grants that need no consent: its own secrets, time limits, rules and projects."""
        before = self.settings or PluginSettings()
        tools = _strictest_rules(before.tools, self.wrapper.tools)
        grants = [] if self.settings else self._secret_grants(shared=False)
        for key in ("allow", "ask", "deny"):
            if (patterns := getattr(tools, key)) != getattr(before.tools, key):
                grants += [Grant("tools", key, pattern) for pattern in patterns or [""]]
        for key, seconds in self.wrapper.timeouts.items():
            # A new plugin takes its client's limit for a call, even if ours is longer.
            is_new_limit = key == "call_timeout" and not self.settings
            least = USUAL_CALL_TIMEOUT if is_new_limit else getattr(before, key)
            if seconds > least and (self.is_moving or not self.settings):
                grants.append(Grant(key, str(round(min(seconds, MAX_TIMEOUT)))))
        if self.projects != list(before.projects):
            grants += [Grant("projects", folder) for folder in self.projects or [""]]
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


def _wider_projects(one: tuple[str, ...], other: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(one + other)) if one and other else ()


def _joined(one: ServerWrapper, other: ServerWrapper) -> ServerWrapper:
    """The wrapper that stands for two entries of the same server."""
    timeouts = {key: max(seconds, other.timeouts[key]) for key, seconds in one.timeouts.items()}
    if not (one.timeouts["call_timeout"] and other.timeouts["call_timeout"]):
        # One of the clients has no limit, so only a limit above ours is worth keeping.
        is_longer = timeouts["call_timeout"] > PluginSettings().call_timeout
        timeouts["call_timeout"] = timeouts["call_timeout"] if is_longer else 0
    return replace(
        one,
        tools=_strictest_rules(one.tools, other.tools),
        timeouts=timeouts,
        projects=_wider_projects(one.projects, other.projects),
        notes=tuple(dict.fromkeys(one.notes + other.notes)),
    )


def _strictest_rules(one: ToolRules, other: ToolRules) -> ToolRules:
    allow = other.allow if one.allow is None or one.allow == ("*",) else one.allow
    if allow is not None and other.allow is not None and "*" not in other.allow:
        allow = tuple(pattern for pattern in allow if pattern in other.allow)
    ask, deny = dict.fromkeys(one.ask + other.ask), dict.fromkeys(one.deny + other.deny)
    return ToolRules(allow=allow, ask=tuple(ask), deny=tuple(deny))


class ImportPlanner:
    """Collects the `plans` of one import, so that they clash with nothing stored or planned.

    With `moves`, the servers are to leave their clients. A secret that one took from its client's
    environment is then stored, since the daemon has that of whichever client started it.
    """

    def __init__(self, config: Config, *, moves: bool = False) -> None:
        self._moves = moves
        self._plans_by_label: dict[str, list[PluginPlan]] = defaultdict(list)
        self.plans: list[PluginPlan] = []
        self.config = config
        self.profiles = ProfileAdvisor(config)
        # With no environment: a name counts as taken, or as set, only if the store has it.
        self._store = SecretStore(real_state_path(), {})
        self.stored_secrets = set(self._store.locations())
        self.new_secrets: set[str] = set()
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
        label, twin = wrapper.label, None
        for plan in self._plans_by_label[label]:
            if plan.wrapper.moved == wrapper.moved:
                plan.wrapper = _joined(plan.wrapper, wrapper)
                return plan
        planned = {plan.name for plan in self.plans}
        for name, installed in self._installed.items():
            if installed.source == f"{GENERATED_PREFIX}{name} {label}":
                plan = self._draft(name, f"{name} {label}", wrapper)
                # With other credentials, the same command is another account.
                own_secrets = _secrets_used_by(plan.settings or PluginSettings())
                if name not in planned and own_secrets >= set(plan.secrets_of("moved")):
                    self._keep_transport(plan, installed)
                    return self._add(plan)
                twin = name
        if twin:
            note = f"{twin} is the same server with other credentials, and stays as it is"
            wrapper = replace(wrapper, notes=(*wrapper.notes, note))
        taken = {*planned, *config.damaged, *self._installed}
        for root, key in config.key_by_root.items():
            if not is_bundled(root):
                taken |= {key, os.path.basename(root)}
        if wrapper.is_untrusted:
            taken.update(bundled_names())
        # An entry that waits for a plugin of its name has grants that were meant for another.
        taken |= config.uninstalled.keys() - config.sources.keys()
        name = next(name for name in _numbered(plugin_name(wrapper.name)) if name not in taken)
        return self._add(self._draft(name, f"{name} {label}", wrapper))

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
    def install(
        self, plans: Sequence[PluginPlan], accepted: Mapping[str, Sequence[Grant]]
    ) -> dict[str, InstalledPlugin]:
        """Store the plans' secrets, then install their plugins with the `accepted` grants.

        Both `accepted` and the result go by the plugins' names. In that order, a kill in between
        only leaves some unused secrets.
        """
        self._store_secrets(plans, accepted)
        found, generated = {}, []
        with tempfile.TemporaryDirectory(prefix="plugsup-") as scratch:
            for plan in plans:
                for grant in accepted[plan.name]:
                    if kind := plan.wrapper.missing.get(grant):
                        _create(Path(grant.entry), kind)
                name, grants = plan.name, [*plan.given, *accepted[plan.name]]
                if plan.settings and not grants and not describe_tree_change(self._installed[name]):
                    found[name] = self._installed[name]
                else:
                    folder, outdated = _write_plugin(plan, scratch), plan.offer.outdated
                    generated.append(GeneratedPlugin(folder, plan.label, grants, outdated))
            installed = install_all_generated(generated, self.config.file) if generated else []
        return found | {plugin.name: plugin for plugin in installed}

    @explained_os_errors()
    def reinstall(self, plans: Sequence[PluginPlan]) -> list[InstalledPlugin]:
        """Write the files of plugins that have been installed anew, and leave their grants."""
        with tempfile.TemporaryDirectory(prefix="plugsup-") as scratch:
            generated = [GeneratedPlugin(_write_plugin(p, scratch), p.label) for p in plans]
            return install_all_generated(generated, self.config.file)

    def _keep_transport(self, plan: PluginPlan, installed: InstalledPlugin) -> None:
        """An earlier trial may have found that the server has the other transport."""
        if plan.wrapper.guesses_transport and not describe_tree_change(installed):
            plugin = self.config.load_plugin(installed.root)
            for server in plugin.servers if isinstance(plugin, Plugin) else ():
                if isinstance(server, RemoteServer):
                    plan.set_transport(server.type)

    def _store_secrets(
        self, plans: Sequence[PluginPlan], accepted: Mapping[str, Sequence[Grant]]
    ) -> None:
        with locked(real_state_path(), "import.lock"):
            self.stored_secrets = set(self._store.locations())
            for plan in plans:
                values = {plan.secrets["moved", key]: v for key, v in plan.wrapper.moved.items()}
                if set(plan.proposed) <= set(accepted[plan.name]):
                    values |= {name: os.environ[name] for name in plan.copied}
                for name, value in values.items():
                    if name not in self.stored_secrets:
                        self._store.set(name, value)
                        self.stored_secrets.add(name)
                        self.new_secrets.add(name)
                    elif not self._has_value(name, value):
                        raise CannotImportError(f"the secret {name} was set meanwhile. Try again")

    def _add(self, plan: PluginPlan, given: Sequence[Grant] = ()) -> PluginPlan:
        plan.offer = self._offer(plan, given)
        plan.is_moving = self._moves
        if self._moves:
            unstored = [
                name for name in plan.secrets_of("shared") if name not in self.stored_secrets
            ]
            plan.copied = [name for name in unstored if os.environ.get(name, "").strip()]
        self.plans.append(plan)
        self._plans_by_label[plan.label.removeprefix(f"{plan.name} ")].append(plan)
        self._used_secrets |= set(plan.secrets.values())
        return plan

    def _offer(self, plan: PluginPlan, given: Sequence[Grant]) -> ProfileOffer:
        entry = plan.wrapper.entry
        if "command" not in entry:
            return ProfileOffer()
        env = {**entry["env"], **plan.wrapper.templates}
        env.pop("PATH", None)  # We set it, to keep the user's own Node.
        server = StdioServer(SERVER_NAME, entry["command"], tuple(entry["args"]), env)
        if not (profile := named_profile(server, self.profiles.library)):
            return ProfileOffer()
        if plan.wrapper.is_untrusted:
            offer = declined_offer(profile, "a project's file gets none. Use `plugsup add`")
        else:
            settings = self._entry_of(plan.label) or PluginSettings()
            offer = self.profiles.for_server(server, settings, [*given, *plan.given])
        needs = [need for need in profile.needs if not (need.note or need.optional)]
        plan.lacks_profile = bool(needs) and not offer.file
        return offer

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


def _write_plugin(plan: PluginPlan, parent: str) -> Path:
    """Write the plan's plugin in a new folder inside `parent`, and return that."""
    entry, ours = dict(plan.wrapper.entry), {NAMESPACE: {"placeholders": True}}
    if "args" in entry:
        entry["args"] = list(map(plan.with_placeholders, entry["args"]))
    files = {
        "plugin.json": {"$schema": SCHEMA, "name": plan.name, "extensions": ours},
        "mcp.json": {
            "$schema": SCHEMA.replace("plugin.schema", "mcp.schema"),
            "mcpServers": {SERVER_NAME: entry},
        },
    }
    (folder := Path(parent, plan.name)).mkdir()
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content, indent=2) + "\n")
    return folder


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
