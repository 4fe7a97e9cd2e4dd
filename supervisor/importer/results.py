"""Carry out an adoption, and keep the account of it that the user gets."""

import json
import shlex
from collections.abc import Sequence

from attrs import asdict

from supervisor.bundle import Rejection
from supervisor.importer.planner import ImportPlanner
from supervisor.importer.plugin_plan import PluginPlan
from supervisor.importer.values import CannotImportError
from supervisor.install import InstallError
from supervisor.install.callbacks import UserCallbacks
from supervisor.install.packages import prepare_plugin
from supervisor.install.preview import JsonReport
from supervisor.settings import secrets_named_in_text
from supervisor.store import ConfigError, SecretError
from supervisor.store.config import open_config
from supervisor.store.grants import Grant, switch_grant


def plan_report(adoption: PluginPlan, adopter: ImportPlanner) -> JsonReport:
    """The plugin's part of `--json`. Values of variables and headers are never in it."""
    wrapper = adoption.wrapper
    wanted = [*adoption.secrets_of("asked"), *adoption.secrets_of("shared")]
    return {
        "name": adoption.name,
        "state": "present" if adoption.settings else "planned",
        "runs": wrapper.runs,
        "variables": list(wrapper.entry.get("env", ())),
        "secrets": adoption.secrets_of("moved"),
        "unset": [name for name in wanted if not adopter.is_set(name)],
        "tools": asdict(wrapper.tools),
        "proposed": list(map(_pair, adoption.proposed)),
        "granted": [],
        "withheld": [[*_pair(grant), why] for grant, why in wrapper.withheld.items()],
        "notes": list(wrapper.notes),
        "prepared": [],
        "error": None,
    }


def apply_plan(
    adoption: PluginPlan, adopter: ImportPlanner, accepted: Sequence[Grant], user: UserCallbacks
) -> JsonReport:
    """Install and prepare it. Return the facts that this changes."""
    if adoption.wrapper.is_container and not adoption.settings:
        # It is planned only where the user has said that it may run unconfined.
        accepted = list(dict.fromkeys([*accepted, switch_grant("sandbox")]))
    try:
        installed = adopter.install(adoption, accepted)
    except (CannotImportError, InstallError, ConfigError, SecretError) as fault:
        return {"state": "failed", "error": str(fault)}
    config, root = open_config(adopter.config.file), installed.root
    if root not in adopter.config.installed:
        origin = {"source": installed.source, "commit": None, "digest": installed.release.digest}
        user.record(config, "install", root, **origin)
    if accepted:
        user.record(config, "grant", root, grants=[each[:2] for each in accepted])
    done: JsonReport = {"state": "present" if adoption.settings else "installed"}
    done["granted"] = list(map(_pair, accepted))
    if isinstance(plugin := config.load_plugin(root), Rejection):
        return done | {"error": plugin.message}
    outcomes = prepare_plugin(plugin, config.settings_for(root), config, user)
    if not all(each.ok for each in outcomes):
        remedy = f"Run: plugsup prepare {config.command_handle(root)}"
        done["error"] = f"it is installed, but not prepared. {remedy}"
    return done | {"prepared": list(map(asdict, outcomes))}


def follow_up_commands(adoption: PluginPlan, plugin: JsonReport, config: str | None) -> list[str]:
    """The commands that the server may still need."""
    options = {"read": "--read", "write": "--write", "hosts": "--host", "env": "--env"}
    left = [each for each in adoption.proposed if _pair(each) not in plugin["granted"]]
    commands = [f"plugsup secret set {name}" for name in plugin["unset"]]
    words = [
        word
        for key, entry, value in left
        if key in options
        for word in (options[key], f"{entry}={value}" if key == "env" else entry)
    ]
    if words:
        words += ["--config", config] if config else []
        commands.append(shlex.join(["plugsup", "grant", adoption.name, *words]))
    for _, server, line in (each for each in left if each.key == "headers"):
        header, value = map(json.dumps, line.split(": ", 1))
        commands.append(f"in its entry of the config, headers.{server}.{header} = {value}")
    return commands


def _pair(grant: Grant) -> list[str]:
    if secrets := secrets_named_in_text(grant.value):
        name = grant.entry if grant.key == "env" else grant.value.partition(":")[0]
        return [grant.key, f"{name} from the secret {', '.join(secrets)}"]
    return [grant.key, grant.entry]
