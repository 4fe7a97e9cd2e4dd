"""What a plugin holds and asks for, as it is put to the user before they accept it."""

import shlex
from collections.abc import Iterable
from typing import Any

import attrs

from supervisor.bundle import Plugin, RemoteServer, StdioServer
from supervisor.cli.granting import worded
from supervisor.cli.printing import say
from supervisor.install.budget import sized
from supervisor.kernel import PluginSettings
from supervisor.prepare import describe
from supervisor.store.editing import held
from supervisor.store.installed import Installed, Release
from supervisor.store.requests import ungranted, unset_variables
from supervisor.text import printable

# Or a plugin could push what matters off the screen. --json has everything.
SHOWN = 12
WIDTH = 300


def release_facts(release: Release) -> dict[str, Any]:
    return {key: value for key, value in attrs.asdict(release).items() if key != "tree"}


def offer(
    plugin: Plugin, installed: Installed, settings: PluginSettings, old: Plugin | None
) -> dict[str, Any]:
    """`old` is the release that it would replace."""
    requested = ungranted(plugin, settings)
    before = ungranted(old, settings) if old else []
    return {
        "name": installed.name,
        "source": installed.source,
        **release_facts(installed.release),
        "description": plugin.manifest.description,
        "layout": plugin.layout,
        "servers": {each.name: _action(each) for each in plugin.servers},
        "extensions": {each.name: _action(each) for each in plugin.extensions},
        "skills": [each.name for each in plugin.skills.list()],
        "flows": [each.name for each in plugin.flows],
        "not_run": dict(plugin.not_run),
        "diagnostics": [attrs.asdict(each) for each in plugin.diagnostics],
        "granted": [each[:2] for each in held(settings)],
        "requested": requested,
        "newly_requested": [each for each in requested if each not in before],
        "variables": unset_variables(plugin, settings),
    }


def show(facts: dict[str, Any], old: Plugin | None, err: bool) -> None:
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
    tell("content", [f"{facts['files']:,} files, {sized(facts['bytes'])}, {facts['digest']}"])
    if was := facts["replaces"]:
        parts = was["version"], was["fetched_from"], was["commit"] or was["digest"]
        tell("replaces", [", ".join(filter(None, parts))])
    tell("file", (f"{how}: {path}" for path, how in facts["changes"].items()))
    tell("left out", (f"{why}: {path}" for path, why in facts["left_out"].items()), 5)
    tell("note", (f"{each['origin']}: {each['message']}" for each in facts["diagnostics"]), 5)
    for kind in ("skills", "flows"):
        tell(kind, [facts[kind] and f"{len(facts[kind])}: {', '.join(facts[kind])}"])
    for kind in ("servers", "extensions"):
        known = {each.name: _action(each) for each in getattr(old, kind, ())}
        lines = [
            f"{'(new) ' * bool(old and known.get(name) != action)}{name[:60]}: {action}"
            for name, action in facts[kind].items()
        ]
        tell(kind[:-1], sorted(lines, key=lambda line: not line.startswith("(new) ")))
    tell("has", (f"{key} {entry}" for key, entry in facts["granted"]), 1000)
    new = facts["newly_requested"] if old else []
    asked = sorted(facts["requested"], key=lambda each: each not in new)
    tell("asks for", ("(new) " * (each in new) + worded(*each) for each in asked))
    tell("needs", (f"the variable {name}" for name in facts["variables"]))


def _action(server: StdioServer | RemoteServer) -> str:
    if isinstance(server, RemoteServer):
        return f"connects to {server.url}"
    runs = f"runs {shlex.join([server.command, *server.args])}"
    return f"{note}; {runs}" if (note := describe(server)) else runs


def _tight(text: str) -> str:
    return " ".join(filter(None, text.split(" ")))
