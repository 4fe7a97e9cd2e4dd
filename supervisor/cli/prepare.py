"""`plugsup prepare`."""

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs
import click

from supervisor.bundle import Rejection
from supervisor.cli.options import (
    TIERS,
    audit_decision,
    config_option,
    expected_errors,
    find_plugin_root,
)
from supervisor.cli.printing import json_option, say, say_json, warn
from supervisor.text import printable

if TYPE_CHECKING:
    from supervisor.install.packages import UserCallbacks
    from supervisor.packages.preparing import PrepareOutcome
    from supervisor.settings import Sandbox

SHOWN_SCRIPTS = 20


@click.command()
@click.argument("plugins", metavar="[PLUGIN]...", nargs=-1)
@click.option("--update", is_flag=True, help="Fetch again, for newer versions.")
@click.option("--scripts", is_flag=True, help="Run install scripts and builds, confined.")
@click.option(
    "--first-start", is_flag=True, help="Start each program once, confined, to settle in."
)
@click.option("--script-network", is_flag=True, help="Give those all of the network.")
@click.option("--sandbox", type=TIERS, help="The tier, in place of each plugin's own.")
@config_option
@json_option
def prepare(
    plugins: tuple[str, ...],
    update: bool,
    scripts: bool,
    first_start: bool,
    script_network: bool,
    sandbox: "Sandbox | None",
    config: str | None,
    as_json: bool,
) -> int:
    """Fetch the packages of npx and uvx servers, so that they start offline.

    PLUGIN is a name or a folder. Without one, every configured plugin is prepared.
    """
    if script_network and not (scripts or first_start):
        raise click.UsageError("--script-network goes with --scripts or --first-start.")
    with expected_errors():
        from supervisor.install.packages import PrepareOptions, prepare_plugin
        from supervisor.packages.preparing import PrepareOutcome
        from supervisor.store import load_config
        from supervisor.store.desired_state import load_verified

        loaded, outcomes = load_config(config), list[PrepareOutcome]()
        wishes = PrepareOptions(update, scripts, first_start, script_network)
        for root in dict.fromkeys(
            [find_plugin_root(each, loaded) for each in plugins] or loaded.settings_by_root
        ):
            plugin = load_verified(root, loaded)
            if isinstance(plugin, Rejection):
                name = loaded.key_by_root.get(root, root)
                outcomes.append(PrepareOutcome(name, "", "failed", message=plugin.message))
                warn(f"{name} is no usable plugin: {plugin.message}")
                continue
            settings = loaded.settings_for(root)
            settings = attrs.evolve(settings, sandbox=sandbox or settings.sandbox)
            outcomes += prepare_plugin(plugin, settings, loaded, terminal_callbacks(), wishes)
    if as_json:
        say_json({"servers": list(map(attrs.asdict, outcomes))})
    elif not outcomes:
        say("No server needs preparing.")
    elif any(each.state == "prepared" for each in outcomes):
        say("A plugsup that is running takes this up at `plugsup restart` or `restore`.")
    return 0 if all(each.ok for each in outcomes) else 1


def terminal_callbacks() -> "UserCallbacks":
    """Reports go to stderr. Only a terminal is asked about scripts that are not yet allowed."""
    from supervisor.install.packages import UserCallbacks

    return UserCallbacks(functools.partial(say, err=True), _ask, _report, audit_decision)


def _ask(name: str, code: Sequence[str], online: bool) -> bool:
    if not sys.stdin.isatty():
        return False
    say(f"{name}: its packages have code to run while they are installed:", err=True)
    for line in code[:SHOWN_SCRIPTS]:
        say(f"  {printable(line, 200)}", err=True)
    more = f", and {len(code) - SHOWN_SCRIPTS} more" * (len(code) > SHOWN_SCRIPTS)
    network = "with" if online else "without"
    return click.confirm(f"Run that{more}, confined and {network} the network?", err=True)


def _report(outcome: "PrepareOutcome", handle: str) -> None:
    who, packages = f"{outcome.plugin}/{outcome.server[:80]}", ", ".join(outcome.packages)
    if not outcome.ok:
        warn(f"{who} is not prepared: {outcome.message}")
        return
    news = {"prepared": "is prepared", "current": "was prepared already", "shipped": "ships"}
    say(f"{who} {news[outcome.state]}: {packages}", err=True)
    if outcome.scripts:
        names = ", ".join(outcome.scripts[:5]) + ", ..." * (len(outcome.scripts) > 5)
        remedy = f"If it fails without them: plugsup prepare {handle} --scripts"
        say(f"{who}: the install scripts of {names} were not run. {remedy}", err=True)
