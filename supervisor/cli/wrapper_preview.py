"""What `add` and `import` share: show a server that is to be wrapped, and ask about its grants."""

import sys
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.options import combine, flag
from supervisor.cli.printing import say

if TYPE_CHECKING:
    from supervisor.importer.plugin_plan import PluginPlan
    from supervisor.store.grants import Grant

proposal_options = combine(
    flag("--grant", "Also give the rights that plugsup proposes for the server.", "grants"),
    flag("--yes", "Ask no questions. Without --grant, no proposed right is given."),
    flag("--dry-run", "Show what would be done, and change nothing."),
)


def show_wrapper(plugin: dict[str, Any], err: bool) -> None:
    """Print a plugin's `plan_report` as text."""
    lines = [("from", f"{origin['name']} in {origin['file']}") for origin in plugin.get("from", ())]
    lines += [("runs", plugin["runs"]), ("variables", " ".join(plugin["variables"]))]
    lines += [("stores", " ".join(plugin["secrets"]))]
    for key, patterns in plugin["tools"].items():
        allows_nothing = key == "allow" and patterns is not None and not patterns
        lines.append((key, "nothing" if allows_nothing else " ".join(patterns or ())))
    lines += [("proposed", " ".join(pair)) for pair in plugin["proposed"]]
    lines += [("withheld", f"{key} {entry}: {reason}") for key, entry, reason in plugin["withheld"]]
    lines += [("note", note) for note in plugin["notes"]]
    presence = " (installed already)" if plugin["state"] == "present" else ""
    say(plugin["name"] + presence, err=err)
    for key, text in lines:
        if text:
            say(f"  {key:9} {text}", err=err)


def accepted_grants(plan: "PluginPlan", grants: bool, yes: bool) -> list["Grant"]:
    """The proposed grants if the user accepts them, by --grant or on a terminal.

    --yes is no consent to a grant: it only suppresses the question.
    """
    if not grants and plan.proposed and not yes and sys.stdin.isatty():
        grants = click.confirm(f"Grant {plan.name} what is proposed?", err=True)
    return plan.proposed if grants else []
