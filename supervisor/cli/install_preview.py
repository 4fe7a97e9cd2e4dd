"""Put an offer to the user, so that none of the plugin's text can mislead them."""

from collections.abc import Iterable
from typing import Any

from supervisor.bundle import Plugin
from supervisor.cli.grant import describe_grant
from supervisor.cli.printing import say
from supervisor.install.budget import format_size
from supervisor.install.reports import describe_server
from supervisor.text import printable

# Or a plugin could push what matters off the screen. --json has everything.
SHOWN = 12
WIDTH = 300


def show_preview(facts: dict[str, Any], old: Plugin | None, err: bool) -> None:
    """Each line begins with a word of ours, so that none of a plugin's can pass for one."""

    def tell(label: str, lines: Iterable[str | None], most: int = SHOWN) -> None:
        found = list(filter(None, lines))
        more = [f"... and {len(found) - most} more; see --json"] * (len(found) > most)
        for line in (*found[:most], *more):
            # A run of spaces would wrap the rest onto what looks like a line of its own.
            say(f"  {label:10} {printable(_tight(line), WIDTH)}", err=err)

    say(f"{facts['name']} {_tight(facts['version'] or '')}".strip(), err=err)
    tell("says", [facts["description"]])
    tell("source", [facts["source"]])
    tell("points to", [facts["fetched_from"]])
    tell("commit", [facts["commit"] and f"{facts['commit']} ({facts['ref'] or 'HEAD'})"])
    tell("content", [f"{facts['files']:,} files, {format_size(facts['bytes'])}, {facts['digest']}"])
    if was := facts["replaces"]:
        parts = was["version"], was["fetched_from"], was["commit"] or was["digest"]
        tell("replaces", [", ".join(filter(None, parts))])
    tell("file", (f"{how}: {path}" for path, how in facts["changes"].items()))
    tell("left out", (f"{why}: {path}" for path, why in facts["left_out"].items()), 5)
    tell("note", (f"{each['origin']}: {each['message']}" for each in facts["diagnostics"]), 5)
    for kind in ("skills", "flows"):
        tell(kind, [facts[kind] and f"{len(facts[kind])}: {', '.join(facts[kind])}"])
    for kind in ("servers", "extensions"):
        known = {each.name: describe_server(each) for each in getattr(old, kind, ())}
        lines = [
            f"{'(new) ' * bool(old and known.get(name) != action)}{name[:60]}: {action}"
            for name, action in facts[kind].items()
        ]
        tell(kind[:-1], sorted(lines, key=lambda line: not line.startswith("(new) ")))
    tell("has", (f"{key} {entry}" for key, entry in facts["granted"]), 1000)
    new = facts["newly_requested"] if old else []
    asked = sorted(facts["requested"], key=lambda each: each not in new)
    tell("asks for", ("(new) " * (each in new) + describe_grant(*each) for each in asked))
    tell("needs", (f"the variable {name}" for name in facts["variables"]))


def _tight(text: str) -> str:
    return " ".join(filter(None, text.split(" ")))
