"""Carry out a `PluginPlan`, and report on it: before, after, and what is left to do."""

import shlex
from collections.abc import Mapping, Sequence

from msgspec import to_builtins

from supervisor.bundle import Rejection
from supervisor.importer.planner import ImportPlanner, PluginPlan
from supervisor.importer.values import CannotImportError
from supervisor.install.packages import PrepareOptions, UserCallbacks, prepare_plugin
from supervisor.install.profile_offer import grant_pair
from supervisor.install.reports import JsonReport
from supervisor.settings import secrets_named_in_text
from supervisor.store import Config, ConfigError, SecretError
from supervisor.store.config import open_config
from supervisor.store.editing import SourceEdit, adding, edit_sources
from supervisor.store.grants import PATH_KEYS, Grant, switch_grant
from supervisor.store.installed import InstalledPlugin, InstallError

# The option of `plugsup grant` for each key of the config that has one.
_OPTIONS = {
    **{key: f"--{key}" for key in PATH_KEYS},
    "hosts": "--host",
    "secrets": "--secret",
    "argument_secrets": "--argument-secret",
}


def plan_report(plan: PluginPlan, planner: ImportPlanner) -> JsonReport:
    """The plugin's part of `--json`. Values of variables and headers are never in it."""
    wrapper = plan.wrapper
    notes = list(wrapper.notes)
    notes += [f"with its grant, ${name} is stored as it is now" for name in plan.copied]
    if plan.settings and not (plan.settings.enabled or plan.is_moving):
        notes.append(f"it is turned off. To use it: plugsup set {plan.name} enabled=true")
    for name in plan.argument_secrets:
        where = "where `ps` shows it to this machine's users"
        notes.append(f"the secret {name} goes into its arguments, {where}")
    if set(plan.argument_secrets) & set(plan.secrets_of("moved")):
        notes.append("it is masked in results. If it is not a secret, add the server with --public")
    for grant in filter(wrapper.missing.get, plan.proposed):
        notes.append(f"with its grant, {grant.entry} is made as an empty {wrapper.missing[grant]}")
    return {
        "name": plan.name,
        "state": "present" if plan.settings else "planned",
        "runs": plan.with_placeholders(wrapper.runs),
        "variables": list(wrapper.entry.get("env", ())),
        "secrets": plan.secrets_of("moved"),
        "stored": [],
        "unset": [name for name in _wanted_secrets(plan) if name not in planner.stored_secrets],
        "tools": to_builtins(wrapper.tools),
        "proposed": [describe_grant(grant, plan) for grant in plan.proposed],
        "granted": [],
        "withheld": [[g.key, g.entry, reason] for g, reason in wrapper.withheld.items()],
        "notes": notes,
        "profile": plan.offer.to_json(),
        "prepared": [],
        "trial": None,
        "error": None,
    }


def apply_plans(
    planner: ImportPlanner, accepted: Mapping[str, Sequence[Grant]], user: UserCallbacks
) -> dict[str, JsonReport]:
    """Install and prepare the planned plugins, with the grants that each has `accepted`.

    Returns, by plugin, the keys of its `plan_report` that this changes.
    """
    grants = {name: list(each) for name, each in accepted.items()}
    for plan in planner.plans:
        if plan.wrapper.is_container and not plan.settings:
            # It is planned only where the user has said that it may run unconfined.
            grants[plan.name] = list(dict.fromkeys([*grants[plan.name], switch_grant("sandbox")]))
    installed = _install(planner.plans, planner, grants)
    config, changes = open_config(planner.config.file), dict[str, JsonReport]()
    for plan in planner.plans:
        if isinstance(plugin := installed[plan.name], str):
            changes[plan.name] = {"state": "failed", "error": plugin}
        else:
            changes[plan.name] = _prepare(plan, plugin, grants[plan.name], planner, config, user)
    return changes


def _install(
    plans: list[PluginPlan], planner: ImportPlanner, grants: Mapping[str, Sequence[Grant]]
) -> Mapping[str, InstalledPlugin | str]:
    """Each plan's plugin, or its error. They go in together, and by halves if that fails."""
    try:
        return planner.install(plans, grants)
    except (CannotImportError, InstallError, ConfigError, SecretError) as error:
        if len(plans) <= 1:
            return {plan.name: str(error) for plan in plans}
    half = len(plans) // 2
    return {**_install(plans[:half], planner, grants), **_install(plans[half:], planner, grants)}


def _prepare(
    plan: PluginPlan,
    installed: InstalledPlugin,
    accepted: Sequence[Grant],
    planner: ImportPlanner,
    config: Config,
    user: UserCallbacks,
) -> JsonReport:
    """Audit a plugin's install, and fetch its packages."""
    root = installed.root
    if root not in planner.config.installed:
        _audit_install(installed, config, user)
    if accepted:
        user.audit(config, "grant", root, grants=[(grant.key, grant.entry) for grant in accepted])
    changes: JsonReport = {"state": "present" if plan.settings else "installed"}
    changes["unset"] = [
        name for name in _wanted_secrets(plan) if name not in planner.stored_secrets
    ]
    changes["stored"] = [name for name in plan.secrets.values() if name in planner.new_secrets]
    changes["granted"] = [describe_grant(grant, plan) for grant in accepted]
    if isinstance(plugin := config.load_plugin(root), Rejection):
        return changes | {"error": plugin.message}
    options = PrepareOptions(trusts_sources=not plan.wrapper.has_foreign_sources)
    outcomes = prepare_plugin(plugin, config.settings_for(root), config, user, options)
    if failed := next((outcome for outcome in outcomes if not outcome.ok), None):
        remedy = f"Run: plugsup prepare {config.cli_name(root)}"
        if "plugsup prepare" in failed.message:  # It names the option that a new try needs.
            remedy = f"The cause: {failed.message}"
        changes["error"] = f"it is installed, but not prepared. {remedy}"
    return changes | {"prepared": list(map(to_builtins, outcomes))}


def switch_transports(
    planner: ImportPlanner, plans: Sequence[PluginPlan], user: UserCallbacks
) -> None:
    """Install these remote servers again, each with the transport that it does not have."""
    for plan in plans:
        is_sse = plan.wrapper.entry["type"] == "sse"
        plan.set_transport("streamable-http" if is_sse else "sse")
    installed = planner.reinstall(plans)
    config = open_config(planner.config.file)
    for plugin in installed:
        _audit_install(plugin, config, user)


def _audit_install(plugin: InstalledPlugin, config: Config, user: UserCallbacks) -> None:
    origin = {"source": plugin.source, "commit": None, "digest": plugin.release.digest}
    user.audit(config, "install", plugin.root, **origin)


def set_enabled(config_file: str, states: Mapping[str, bool]) -> None:
    """Turn these installed plugins on or off, by name. Raises ConfigError."""
    config, edits = open_config(config_file), []
    for root, plugin in config.installed.items():
        if states.get(plugin.name) not in (None, config.settings_for(root).enabled):
            edit = adding([Grant("enabled", str(states[plugin.name]).lower())])
            edits.append(SourceEdit(plugin.source, plugin.name, edit))
    if edits:
        edit_sources(config_file, edits)


def _wanted_secrets(plan: PluginPlan) -> list[str]:
    return [*plan.secrets_of("asked"), *plan.secrets_of("shared")]


def follow_up_commands(plan: PluginPlan, report: JsonReport, config: str | None) -> list[str]:
    """What the user may still have to do: set secrets, and give the grants that they declined."""
    commands = [f"plugsup secret set {name}" for name in report["unset"]]
    declined = [g for g in plan.proposed if describe_grant(g, plan) not in report["granted"]]
    words, config_edits = [], []
    config_option = ["--config", config] if config else []
    for grant in declined:
        if grant.key == "headers":
            header, value = grant.value.split(": ", 1)
            setting = f"headers.{grant.entry}.{header}={value}"
            commands.append(shlex.join(["plugsup", "set", plan.name, setting, *config_option]))
        elif grant.key == "env":
            words += ["--env", f"{grant.entry}={grant.value}"]
        elif grant.key in _OPTIONS and grant not in plan.wrapper.missing:
            words += [_OPTIONS[grant.key], grant.entry]
        else:
            config_edits.append("the same command again, with --grant")
    if words:
        commands.append(shlex.join(["plugsup", "grant", plan.name, *words, *config_option]))
    return commands + list(dict.fromkeys(config_edits))


def describe_grant(grant: Grant, plan: PluginPlan) -> list[str]:
    """A grant as [key, entry], without the user's value of a variable or a header."""
    if grant in plan.offer.proposed:
        return grant_pair(grant)
    if secrets := secrets_named_in_text(grant.value):
        name = grant.entry if grant.key == "env" else grant.value.partition(":")[0]
        return [grant.key, f"{name} from the secret {', '.join(secrets)}"]
    return [grant.key, grant.entry]
