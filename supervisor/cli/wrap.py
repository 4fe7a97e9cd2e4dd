"""`plugsup add` and `plugsup import`: wrap bare MCP servers as plugins."""

import os
import re
import shlex
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.errors import as_failure, as_usage_error, expected_errors
from supervisor.cli.grant import grant_options, parse_grants, warn_of_sockets
from supervisor.cli.options import combine, config_option, flag, option, repeatable
from supervisor.cli.prepare import terminal_callbacks
from supervisor.cli.proposals import (
    TRIAL_NOTICE,
    accepts_proposals,
    profile_lines,
    say_unstored_secrets,
    warn_of_proposed_sockets,
)
from supervisor.cli.terminal import json_option, require_consent, say, say_json, say_text, warn
from supervisor.cli.trial import trial_option, try_plugins

if TYPE_CHECKING:
    from supervisor.importer.planner import PluginPlan
    from supervisor.importer.values import BareServer
    from supervisor.store.grants import Grant

_proposal_options = combine(
    flag("--grant", "Also give the rights that plugsup proposes for the server.", "grants"),
    flag("--yes", "Ask no questions. Without --grant, no proposed right is given."),
    flag("--dry-run", "Show what would be done, and change nothing."),
    trial_option,
)


@click.command()
@grant_options("NAME=VALUE")
@click.argument("words", metavar="-- COMMAND [ARG]... | URL", nargs=-1, required=True)
@repeatable("--header", "'NAME: VALUE'", "Send this HTTP header to the URL.", "headers")
@option("--transport", None, "The URL's transport.", type=click.Choice(["http", "sse"]))
@option("--cwd", "DIR", "Start the command in this folder, or in '${WORKSPACE}'.")
@option("--sandbox", None, "Run it with no sandbox, as docker needs.", type=click.Choice(["none"]))
@flag("--public", "Proceed even if the command or URL seems to hold a credential.")
@_proposal_options
@json_option
def add(plugin: str, config: str | None, as_json: bool, **options: Any) -> int:
    """Make a plugin from an MCP server's command or URL.

    The plugin is named PLUGIN. It is installed, and its npx or uvx packages are fetched. It gets
    the rights that the options name, as with `plugsup grant`. Then it is started once, as a trial.
    The arguments and --env may hold '${WORKSPACE}', '${PLUGIN_DATA}' and '{{cred:NAME}}'.

    \b
    plugsup add files --write ~/docs -- npx -y @modelcontextprotocol/server-filesystem ~/docs
    plugsup add api https://api.example.com/mcp
    """
    with expected_errors():
        from supervisor.importer import command_line, results
        from supervisor.importer.planner import ImportPlanner, plugin_name
        from supervisor.importer.values import CannotImportError
        from supervisor.store.config import open_config
        from supervisor.store.grant_checks import check_path_grants
        from supervisor.store.installed import InstallError

        if plugin != plugin_name(plugin):
            raise click.UsageError("The name comes first: up to 40 of a-z, 0-9 and inner hyphens.")
        planner = ImportPlanner(settings := open_config(config))
        server, given = _parse_server(plugin, options)
        with as_failure(CannotImportError, InstallError, prefix=f"{plugin} was not added: "):
            plan = command_line.plan_added_server(server, given, planner, options["public"])
        check_path_grants(given, None, settings)
        report = results.plan_report(plan, planner)
        _show_wrapper(report, err=as_json)
        warn_of_sockets(given)
        if not options["dry_run"]:
            accepted = [*_accepted_grants(plan, options["grants"], options["yes"]), *given]
            report |= results.apply_plan(plan, planner, accepted, terminal_callbacks())
    if report["state"] == "installed" and not as_json:
        say(f"{plugin} is installed. Restart or reload a running plugsup to use it.")
        for command in results.follow_up_commands(plan, report, config):
            say(f"  It may need: {command}")
        say_unstored_secrets(report["profile"], _cli_name(plugin, config))
    if not (options["dry_run"] or options["no_trial"]):
        _try([report], config, as_json)
    if as_json:
        say_json(report)
    if report["error"]:
        warn(f"{plugin}: {report['error']}")
    return 1 if report["error"] else 0


def _parse_server(name: str, options: dict[str, Any]) -> tuple["BareServer", list["Grant"]]:
    """Return the server that the options describe, and the grants that they give."""
    from supervisor.importer.command_line import separate_credentials
    from supervisor.importer.values import BareServer, CannotImportError
    from supervisor.store.grants import switch_grant

    words = options["words"]
    url = words[0] if re.match("https?://", words[0]) else ""
    if any(":" not in text for text in options["headers"]):
        raise click.UsageError("--header takes 'NAME: VALUE'.")
    if url and (words[1:] or options["cwd"] or options["env"]):
        raise click.UsageError("A URL takes no arguments, --cwd or --env.")
    if not url and (options["headers"] or options["transport"]):
        raise click.UsageError("--header and --transport are for a URL.")
    sse = options["transport"] == "sse" if options["transport"] else None
    argv = () if url else words
    server = BareServer(name, argv, url, sse=sse, cwd=options["cwd"], project=os.getcwd())
    grants = [switch_grant("sandbox")] if options["sandbox"] else []
    grants += parse_grants(options, with_values=True)
    with as_usage_error(CannotImportError):
        return separate_credentials(server, grants, options["headers"])


@click.command("import")
@click.argument("wanted", metavar="[CLIENT|FILE]...", nargs=-1)
@repeatable("--only", "NAME", "Import only the server that has this name in its client.")
@repeatable("--unconfined", "NAME", "Import this docker server, which runs with no sandbox.")
@flag("--rewrite", "In each client's file, replace the servers by plugsup. A backup is kept.")
@flag("--connect", "Point the clients to `plugsup connect` (the daemon), not `plugsup serve`.")
@_proposal_options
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
            _show_wrapper(report, err=as_json)
        for skipped in scan.skipped:
            say("Skipped {name} in {file}: {reason}".format_map(skipped), err=as_json)
        if plans and not options["dry_run"]:
            if options["rewrite"] or any(not plan.settings or plan.given for plan in plans):
                if not options["no_trial"]:
                    say(TRIAL_NOTICE, err=as_json)
                also = ", and rewrite the clients' files" if options["rewrite"] else ""
                require_consent(f"Install all of that{also}?", options["yes"])
            for plan in plans:
                accepted = _accepted_grants(plan, options["grants"], options["yes"])
                plugins[plan.name] |= apply_plan(plan, planner, accepted, terminal_callbacks())
            if not as_json:
                _print_installed(plans, plugins, config)
            if not options["no_trial"]:
                # One that was there already is tried only if it changes, or leaves its client.
                changed = [r for r in plugins.values() if r["state"] == "installed" or r["granted"]]
                _try(list(plugins.values()) if options["rewrite"] else changed, config, as_json)
        working = {name for name, report in plugins.items() if not report["error"]}
        rewrites = options["rewrite"] and not options["dry_run"]
        files = scan.replace_entries(working, options["connect"], config, write=rewrites)
    errors = [f"{name}: {report['error']}" for name, report in plugins.items() if report["error"]]
    result = {"plugins": list(plugins.values()), "skipped": scan.skipped, "files": files}
    if as_json:
        say_json({**result, "errors": scan.errors})
    else:
        _print_files(files, options["dry_run"])
    _warn_of_failed_trials(plugins, files)
    for error in (*scan.errors, *errors):
        warn(error)
    return 1 if scan.errors or errors else 0


def _try(reports: list[dict[str, Any]], config: str | None, as_json: bool) -> None:
    """Try the plugins that are installed and prepared, and add the results to their reports."""
    ready = {report["name"]: report for report in reports if not report["error"]}
    for name, servers in try_plugins(ready, config, as_json).items():
        ready[name]["trial"] = servers


def _warn_of_failed_trials(plugins: dict[str, dict[str, Any]], files: list[dict[str, Any]]) -> None:
    """Name each server that --rewrite took out of its client, and that did not start here."""
    backups = {file["file"]: file["backup"] for file in files}
    for name, report in plugins.items():
        if any(server["error"] for server in report["trial"] or ()):
            for origin in report["from"]:
                if backup := backups.get(origin["file"]):
                    warn(
                        f"{name} FAILED its trial, and is no longer in {origin['file']}. Your"
                        f" client lacks it until you mend it as shown above, or restore {backup}"
                    )


def _cli_name(plugin: str, config: str | None) -> str:
    return shlex.join([plugin, "--config", config] if config else [plugin])


def _print_installed(
    plans: list["PluginPlan"], plugins: dict[str, dict[str, Any]], config: str | None
) -> None:
    """Say which plugins an import has installed, and what they may still need."""
    from supervisor.importer.results import follow_up_commands

    if installed := [name for name, report in plugins.items() if report["state"] == "installed"]:
        say(f"Installed {', '.join(installed)}.")
    for plan in plans:
        if (report := plugins[plan.name])["state"] != "failed":
            for command in follow_up_commands(plan, report, config):
                say(f"  {plan.name} may need: {command}")
            say_unstored_secrets(report["profile"], _cli_name(plan.name, config))


def _print_files(files: list[dict[str, Any]], dry_run: bool) -> None:
    """Say what an import has done to the clients' files, or what the user can do to them."""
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


def _show_wrapper(plugin: dict[str, Any], err: bool) -> None:
    """Print a plugin's `plan_report` as text."""
    lines = [("from", f"{origin['name']} in {origin['file']}") for origin in plugin.get("from", ())]
    lines += [("runs", plugin["runs"]), ("variables", " ".join(plugin["variables"]))]
    lines += [("stores", " ".join(plugin["secrets"]))]
    for key, patterns in plugin["tools"].items():
        allows_nothing = key == "allow" and patterns is not None and not patterns
        lines.append((key, "nothing" if allows_nothing else " ".join(patterns or ())))
    of_profile = [[key, entry] for key, entry, _ in plugin["profile"]["proposed"]]
    lines += [("proposed", " ".join(pair)) for pair in plugin["proposed"] if pair not in of_profile]
    lines += [("withheld", f"{key} {entry}: {reason}") for key, entry, reason in plugin["withheld"]]
    lines += [("note", note) for note in plugin["notes"]]
    lines += profile_lines(plugin["profile"])
    presence = " (installed already)" if plugin["state"] == "present" else ""
    say(plugin["name"] + presence, err=err)
    for key, text in lines:
        if text:
            say(f"  {key:9} {text}", err=err)
    warn_of_proposed_sockets(plugin["proposed"])


def _accepted_grants(plan: "PluginPlan", grants: bool, yes: bool) -> list["Grant"]:
    return plan.proposed if plan.proposed and accepts_proposals(plan.name, grants, yes) else []
