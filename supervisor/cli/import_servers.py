"""`plugsup import`."""

import os
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli import wrapper_preview
from supervisor.cli.options import config_option, expected_errors, require_consent, yes_option
from supervisor.cli.prepare import terminal_callbacks
from supervisor.cli.printing import json_option, say, say_json, say_text, warn

if TYPE_CHECKING:
    from supervisor.importer.scan import ImportScan


@click.command("import")
@click.argument("wanted", metavar="[CLIENT|FILE]...", nargs=-1)
@click.option("--only", metavar="NAME", multiple=True, help="Only the server of this name.")
@click.option("--unconfined", metavar="NAME", multiple=True, help="Let this server run docker.")
@click.option("--rewrite", is_flag=True, help="Put plugsup in their place in each client's file.")
@click.option("--connect", is_flag=True, help="Have clients use the daemon.")
@yes_option
@wrapper_preview.grant_option
@wrapper_preview.dry_run_option
@config_option
@json_option
def import_(
    wanted: tuple[str, ...],
    only: tuple[str, ...],
    unconfined: tuple[str, ...],
    config: str | None,
    as_json: bool,
    **options: bool,
) -> int:
    """Make plugins of the MCP servers in your clients' configs.

    CLIENT is claude-code, claude-desktop, cursor, vscode, codex or gemini. Each is read for you and
    for the project in this folder. With no CLIENT or FILE, all are.
    """
    with expected_errors():
        from supervisor.importer.locations import find_locations
        from supervisor.importer.results import apply_plan
        from supervisor.importer.scan import ImportScan
        from supervisor.importer.values import CannotImportError
        from supervisor.store.config import open_config

        settings, here = open_config(config), os.getcwd()
        try:
            survey = ImportScan(find_locations(wanted, here), settings, here, only, unconfined)
        except CannotImportError as fault:
            raise click.UsageError(f"{fault}.") from None
        plans, plugins = survey.planner.plans, _show(survey, as_json)
        if plans and not options["dry_run"]:
            if options["rewrite"] or any(not each.settings or each.given for each in plans):
                also = ", and rewrite the clients' files" * options["rewrite"]
                require_consent(f"Install all of that{also}?", options["yes"])
            for each in plans:
                accepted = wrapper_preview.accepted_grants(each, options["grants"], options["yes"])
                plugins[each.name] |= apply_plan(
                    each, survey.planner, accepted, terminal_callbacks()
                )
        working = {name for name, each in plugins.items() if not each["error"]}
        rewrites = options["rewrite"] and not options["dry_run"]
        files = survey.replace_entries(working, options["connect"], config, rewrite=rewrites)
    errors = [f"{name}: {each['error']}" for name, each in plugins.items() if each["error"]]
    if as_json:
        result = {"plugins": list(plugins.values()), "skipped": survey.skipped, "files": files}
        say_json({**result, "errors": survey.errors})
    else:
        _conclude(survey, plugins, files, config, options["dry_run"])
    for error in (*survey.errors, *errors):
        warn(error)
    return 1 if survey.errors or errors else 0


def _show(survey: "ImportScan", err: bool) -> dict[str, dict[str, Any]]:
    plugins = {each.name: survey.report(each) for each in survey.planner.plans}
    for plugin in plugins.values():
        wrapper_preview.show_wrapper(plugin, err)
    for skipped in survey.skipped:
        say("Skipped {name} in {file}: {reason}".format_map(skipped), err=err)
    return plugins


def _conclude(
    survey: "ImportScan",
    plugins: dict[str, dict[str, Any]],
    files: list[dict[str, Any]],
    config: str | None,
    dry: bool,
) -> None:
    from supervisor.importer.results import follow_up_commands

    if installed := [name for name, each in plugins.items() if each["state"] == "installed"]:
        say(f"Installed {', '.join(installed)}.")
    for each in () if dry else survey.planner.plans:
        if (plugin := plugins[each.name])["state"] != "failed":
            for command in follow_up_commands(each, plugin, config):
                say(f"  {each.name} may need: {command}")
    for file in files:
        names = ", ".join(file["replaces"])
        if file["backup"]:
            say(f"plugsup has replaced {names} in {file['file']}. Backup: {file['backup']}")
        else:
            say(f"This entry replaces {names} in {file['file']}:")
            say_text(file["text"])
    if dry:
        say("Nothing was changed.")
    elif any(not file["backup"] for file in files):
        say("Those files still have their servers and credentials. --rewrite takes them out.")
