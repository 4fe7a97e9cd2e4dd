"""`plugsup import`: wrap the MCP servers in other clients' configs as plugins."""

import os
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.errors import as_usage_error, expected_errors
from supervisor.cli.options import config_option, flag, json_option, repeatable
from supervisor.cli.prepare import terminal_callbacks
from supervisor.cli.printing import say, say_json, say_text, warn
from supervisor.cli.prompts import require_consent
from supervisor.cli.wrapper_preview import accepted_grants, proposal_options, show_wrapper

if TYPE_CHECKING:
    from supervisor.importer.scan import ImportScan


@click.command("import")
@click.argument("wanted", metavar="[CLIENT|FILE]...", nargs=-1)
@repeatable("--only", "NAME", "Import only the server that has this name in its client.")
@repeatable("--unconfined", "NAME", "Import this docker server, which runs with no sandbox.")
@flag("--rewrite", "In each client's file, replace the servers by plugsup. A backup is kept.")
@flag("--connect", "Point the clients to `plugsup connect` (the daemon), not `plugsup serve`.")
@proposal_options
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
    """Make plugins from the MCP servers that your clients have.

    CLIENT is claude-code, claude-desktop, cursor, vscode, codex or gemini. Both your own config and
    that of the project in this folder are read. FILE is any other config file. With neither, every
    client is read.
    """
    with expected_errors():
        from supervisor.importer.locations import find_locations
        from supervisor.importer.results import apply_plan
        from supervisor.importer.scan import ImportScan
        from supervisor.importer.values import CannotImportError
        from supervisor.store.config import open_config

        settings, here = open_config(config), os.getcwd()
        with as_usage_error(CannotImportError):
            scan = ImportScan(find_locations(wanted, here), settings, here, only, unconfined)
        planner, plans = scan.planner, scan.planner.plans
        plugins = {plan.name: scan.report(plan) for plan in plans}
        for report in plugins.values():
            show_wrapper(report, err=as_json)
        for skipped in scan.skipped:
            say("Skipped {name} in {file}: {reason}".format_map(skipped), err=as_json)
        if plans and not options["dry_run"]:
            if options["rewrite"] or any(not plan.settings or plan.given for plan in plans):
                also = ", and rewrite the clients' files" if options["rewrite"] else ""
                require_consent(f"Install all of that{also}?", options["yes"])
            for plan in plans:
                accepted = accepted_grants(plan, options["grants"], options["yes"])
                plugins[plan.name] |= apply_plan(plan, planner, accepted, terminal_callbacks())
        working = {name for name, report in plugins.items() if not report["error"]}
        rewrites = options["rewrite"] and not options["dry_run"]
        files = scan.replace_entries(working, options["connect"], config, rewrite=rewrites)
    errors = [f"{name}: {report['error']}" for name, report in plugins.items() if report["error"]]
    if as_json:
        result = {"plugins": list(plugins.values()), "skipped": scan.skipped, "files": files}
        say_json({**result, "errors": scan.errors})
    else:
        _print_summary(scan, plugins, files, config, options["dry_run"])
    for error in (*scan.errors, *errors):
        warn(error)
    return 1 if scan.errors or errors else 0


def _print_summary(
    scan: "ImportScan",
    plugins: dict[str, dict[str, Any]],
    files: list[dict[str, Any]],
    config: str | None,
    dry_run: bool,
) -> None:
    from supervisor.importer.results import follow_up_commands

    if installed := [name for name, report in plugins.items() if report["state"] == "installed"]:
        say(f"Installed {', '.join(installed)}.")
    for plan in scan.planner.plans:
        if not dry_run and plugins[plan.name]["state"] != "failed":
            for command in follow_up_commands(plan, plugins[plan.name], config):
                say(f"  {plan.name} may need: {command}")
    for file in files:
        names = ", ".join(file["replaces"])
        if file["backup"]:
            say(f"plugsup has replaced {names} in {file['file']}. Backup: {file['backup']}")
        else:
            say(f"This entry replaces {names} in {file['file']}:")
            say_text(file["text"])
    if dry_run:
        say("Nothing was changed.")
    elif any(not file["backup"] for file in files):
        say("Those files still have their servers and credentials. --rewrite takes them out.")
