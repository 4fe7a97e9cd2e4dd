"""What `add` and `import` share: show a server that is to be wrapped, and ask about its grants."""

import sys
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.printing import say

if TYPE_CHECKING:
    from supervisor.importer.plugin_plan import PluginPlan
    from supervisor.store.grants import Grant

grant_option = click.option(
    "--grant", "grants", is_flag=True, help="Also accept the grants that are proposed."
)
dry_run_option = click.option("--dry-run", is_flag=True, help="Show it, and change nothing.")


def show_wrapper(plugin: dict[str, Any], err: bool) -> None:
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


def accepted_grants(adoption: "PluginPlan", grants: bool, yes: bool) -> list["Grant"]:
    """`--yes` is no consent to a grant, and it asks for no questions."""
    if not grants and adoption.proposed and not yes and sys.stdin.isatty():
        grants = click.confirm(f"Grant {adoption.name} what is proposed?", err=True)
    return adoption.proposed if grants else []
