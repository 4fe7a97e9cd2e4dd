"""`plugsup doctor`."""

import os

import attrs
import click

from supervisor.cli.printing import json_option, require_linux, say, say_json


@click.command()
@json_option
def doctor(as_json: bool) -> int:
    """Try each sandbox tier, and say what this host enforces."""
    require_linux()
    import trio

    from supervisor.launch import Launcher, report_tiers
    from supervisor.store import Config, default_config_path, find_host_paths

    places = find_host_paths(Config())
    launcher = Launcher(places, {}, os.environ, say)
    findings = trio.run(report_tiers, launcher)
    chosen = next((finding.tier for finding in findings if finding.available), None)
    facts = {
        "landlock_abi": launcher.host.abi,
        "config": default_config_path(),
        "state": places.state,
    }
    if as_json:
        say_json({"sandbox": chosen, **facts, "tiers": [attrs.asdict(f) for f in findings]})
        return int(chosen is None)
    say(f"Plugins run in the {chosen} tier." if chosen else "No sandbox works, so no plugin runs.")
    for finding in findings:
        say("")
        say(f"{finding.tier}: {'works' if finding.available else f'unavailable: {finding.fault}'}")
        for line in finding.enforces:
            say(f"  + {line}")
        for line in finding.gaps:
            say(f"  - {line}")
        for strength, sign in (("hard", "+"), ("soft", "-")):
            if keys := [key for key, each in finding.limits.items() if each == strength]:
                say(f"  {sign} {strength} limits: {', '.join(keys)}")
        if finding.remedy:
            say(f"  To get it: {finding.remedy}")
    say("")
    say("Landlock ABI {landlock_abi}; config {config}; state {state}".format_map(facts))
    return int(chosen is None)
