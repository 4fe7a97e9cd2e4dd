"""Show a plugin before it is installed, so that none of its text can mislead the user."""

from collections.abc import Iterable
from typing import Any

from supervisor.bundle import Plugin
from supervisor.cli.grant import describe_grant
from supervisor.cli.proposals import profile_lines, warn_of_proposed_sockets
from supervisor.cli.terminal import say
from supervisor.install.budget import format_size
from supervisor.install.reports import describe_server
from supervisor.text import printable

# Without limits, a plugin could push what matters off the screen. --json has everything.
MAX_LINES = 12
MAX_WIDTH = 300


def show_preview(report: dict[str, Any], old: Plugin | None, err: bool) -> None:
    """Print an install report. `old` is the release that it would replace.

    Each line begins with a label of ours, so that no line of the plugin's can pass for one.
    """

    def section(label: str, lines: Iterable[str | None], limit: int = MAX_LINES) -> None:
        shown = list(filter(None, lines))
        if len(shown) > limit:
            shown[limit:] = [f"... and {len(shown) - limit} more; see --json"]
        for line in shown:
            # A run of spaces would wrap the rest onto what looks like a line of its own.
            say(f"  {label:10} {printable(_collapse_spaces(line), MAX_WIDTH)}", err=err)

    say(f"{report['name']} {_collapse_spaces(report['version'] or '')}".strip(), err=err)
    section("says", [report["description"]])
    section("source", [report["source"]])
    section("points to", [report["fetched_from"]])
    if report["commit"]:
        section("commit", [f"{report['commit']} ({report['ref'] or 'HEAD'})"])
    size = format_size(report["bytes"])
    section("content", [f"{report['files']:,} files, {size}, {report['digest']}"])
    if prior := report["replaces"]:
        parts = prior["version"], prior["fetched_from"], prior["commit"] or prior["digest"]
        section("replaces", [", ".join(filter(None, parts))])
    section("file", (f"{how}: {path}" for path, how in report["changes"].items()))
    section("left out", (f"{reason}: {path}" for path, reason in report["left_out"].items()), 5)
    section("note", map("{origin}: {message}".format_map, report["diagnostics"]), 5)
    for kind in ("skills", "flows"):
        if names := report[kind]:
            section(kind, [f"{len(names)}: {', '.join(names)}"])
    for kind, label in (("servers", "server"), ("extensions", "extension")):
        before = {server.name: describe_server(server) for server in getattr(old, kind, ())}
        lines = [
            (f"{name[:60]}: {action}", old is not None and before.get(name) != action)
            for name, action in report[kind].items()
        ]
        section(label, _new_first(lines))
    section("has", (f"{key} {entry}" for key, entry in report["granted"]), limit=1000)
    new = report["newly_requested"] if old else []
    section("asks for", _new_first([(describe_grant(*r), r in new) for r in report["requested"]]))
    section("needs", (f"the variable {name}" for name in report["variables"]))
    for label, line in profile_lines(report["profile"]):
        section(label, [line])
    warn_of_proposed_sockets(report["profile"]["proposed"])


def _collapse_spaces(text: str) -> str:
    return " ".join(filter(None, text.split(" ")))


def _new_first(lines: list[tuple[str, bool]]) -> list[str]:
    """Of pairs of a line and whether it is new, put the new lines first, and mark them."""
    new = [f"(new) {line}" for line, is_new in lines if is_new]
    return new + [line for line, is_new in lines if not is_new]
