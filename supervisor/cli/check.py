"""`plugsup check`."""

import os
import sys
from typing import Any

import attrs
import click

from supervisor.bundle import (
    Diagnostic,
    DiskFileSystem,
    LoadLimits,
    Plugin,
    Rejection,
    load_agent_plugin,
)
from supervisor.cli.printing import json_option, require_linux, say, say_json

COMPONENTS = ("skills", "servers", "flows", "extensions")


@click.command()
@click.argument("folders", metavar="[DIR]...", nargs=-1)
@click.option("--config", metavar="FILE", help="Take the plugins and limits from this file.")
@click.option("--strict", is_flag=True, help="Fail on any diagnostic.")
@json_option
def check(folders: tuple[str, ...], config: str | None, strict: bool, as_json: bool) -> int:
    """Load plugins and report what is wrong. Starts nothing."""
    settings, failed = None, False
    names = {each for each in folders if "/" not in each and not os.path.lexists(each)}
    if config or not folders or (names and sys.platform == "linux"):
        require_linux()
        from supervisor.cli.kernel_runner import folders_and_config

        folders, settings = folders_and_config(folders, config)
    for folder in folders:
        if settings and (folder in names or folder in settings.installed):
            from supervisor.store.desired_state import load_verified

            loaded = load_verified(settings.resolve_folder(folder), settings)
        else:
            limits = settings.load_limits if settings else LoadLimits()
            loaded = load_agent_plugin(DiskFileSystem(), folder, limits=limits)
        report = _report(loaded)
        failed |= not report["ok"] or (strict and bool(report["diagnostics"]))
        if as_json:
            say_json(report)
        else:
            _print(folder, report)
    return int(failed)


def _report(loaded: Plugin | Rejection) -> dict[str, Any]:
    report: dict[str, Any] = {"ok": loaded.ok, "name": None, "rejection": None}
    report |= {component: [] for component in COMPONENTS}
    report |= {"permissions": {}, "layout": None, "not_run": {}, "optional": []}
    if isinstance(loaded, Rejection):
        report["rejection"] = {key: getattr(loaded, key) for key in attrs.fields_dict(Diagnostic)}
    else:
        report |= {key: getattr(loaded, key) for key in ("name", "layout", "not_run", "optional")}
        report["permissions"] = {k: v for k, v in attrs.asdict(loaded.permissions).items() if v}
        report["skills"] = [skill.name for skill in loaded.skills.list()]
        for component in COMPONENTS[1:]:
            report[component] = [each.name for each in getattr(loaded, component)]
    return report | {"diagnostics": [attrs.asdict(each) for each in loaded.diagnostics]}


def _print(folder: str, report: dict[str, Any]) -> None:
    layout = f", in the {report['layout']} layout" * (report["layout"] != "standard")
    say(f"{folder}: {report['name']} loads{layout}" if report["ok"] else f"{folder}: rejected")
    for component in COMPONENTS:
        if report[component]:
            say(f"  {component}: {', '.join(report[component])}")
    for key, entries in report["permissions"].items():
        say(f"  asks for {key}: {', '.join(entries)}")
    if report["optional"]:
        say(f"  can use the variables: {', '.join(report['optional'])}")
    for kind, names in report["not_run"].items():
        say(f"  not run, {kind}: {', '.join(names)}")
    for found in report["diagnostics"]:
        say("  {origin}: {message} [{section} {rule}]".format_map(found))
