"""What `add` and `import` share: show a server that is to be wrapped, ask, and install it."""

import json
import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import attrs
import click

from supervisor.bundle import Rejection
from supervisor.cli.printing import say

if TYPE_CHECKING:
    from supervisor.clients.adopting import Adopter, Adoption
    from supervisor.store.editing import Grant

grant_option = click.option(
    "--grant", "grants", is_flag=True, help="Also accept the grants that are proposed."
)
dry_run_option = click.option("--dry-run", is_flag=True, help="Show it, and change nothing.")


def facts(adoption: "Adoption", adopter: "Adopter") -> dict[str, Any]:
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
        "tools": attrs.asdict(wrapper.tools),
        "proposed": list(map(_pair, adoption.proposed)),
        "granted": [],
        "withheld": [[*_pair(grant), why] for grant, why in wrapper.withheld.items()],
        "notes": list(wrapper.notes),
        "prepared": [],
        "error": None,
    }


def show(plugin: dict[str, Any], err: bool) -> None:
    lines = [("from", f"{each['name']} in {each['file']}") for each in plugin.get("from", ())]
    lines += [("runs", plugin["runs"]), ("variables", " ".join(plugin["variables"]))]
    lines += [("stores", " ".join(plugin["secrets"]))]
    for key, patterns in plugin["tools"].items():
        lines += [
            (key, " ".join(patterns or ()) or "nothing" * (key == "allow" and patterns == ()))
        ]
    lines += [("proposed", " ".join(pair)) for pair in plugin["proposed"]]
    lines += [("withheld", f"{key} {entry}: {why}") for key, entry, why in plugin["withheld"]]
    lines += [("note", note) for note in plugin["notes"]]
    say(plugin["name"] + " (installed already)" * (plugin["state"] == "present"), err=err)
    for key, text in lines:
        if text:
            say(f"  {key:9} {text}", err=err)


def accepts(adoption: "Adoption", grants: bool, yes: bool) -> list["Grant"]:
    """`--yes` is no consent to a grant, and it asks for no questions."""
    if not grants and adoption.proposed and not yes and sys.stdin.isatty():
        grants = click.confirm(f"Grant {adoption.name} what is proposed?", err=True)
    return adoption.proposed if grants else []


def carry_out(
    adoption: "Adoption",
    adopter: "Adopter",
    accepted: Sequence["Grant"],
    file: str,
    plugin: dict[str, Any],
) -> None:
    """Install and prepare it, and note in `plugin` what came of that."""
    from supervisor.cli.prepare import prepare_plugin
    from supervisor.clients.values import UnfitError
    from supervisor.install import InstallError
    from supervisor.store import ConfigError, SecretError
    from supervisor.store.config import open_config

    try:
        root = adopter.install(adoption, accepted)
    except (UnfitError, InstallError, ConfigError, SecretError) as fault:
        plugin |= {"state": "failed", "error": str(fault)}
        return
    plugin["state"] = "present" if adoption.settings else "installed"
    plugin["granted"] = list(map(_pair, accepted))
    config = open_config(file)
    loaded = config.load_plugin(root)
    if isinstance(loaded, Rejection):
        plugin["error"] = loaded.message
        return
    outcomes = prepare_plugin(loaded, config)
    plugin["prepared"] = list(map(attrs.asdict, outcomes))
    if not all(each.ok for each in outcomes):
        plugin["error"] = f"it is installed, but not prepared. Run: plugsup prepare {loaded.name}"


def what_is_left(adoption: "Adoption", plugin: dict[str, Any], config: str | None) -> list[str]:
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


def _pair(grant: "Grant") -> list[str]:
    from supervisor.kernel.secrets import named_in_text

    if secrets := named_in_text(grant.value):
        name = grant.entry if grant.key == "env" else grant.value.partition(":")[0]
        return [grant.key, f"{name} from the secret {', '.join(secrets)}"]
    return [grant.key, grant.entry]
