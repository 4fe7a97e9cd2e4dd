"""`plugsup add`: wrap one bare MCP server as a plugin."""

import os
import re
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.errors import as_failure, as_usage_error, expected_errors
from supervisor.cli.grant import grant_options, parse_grants
from supervisor.cli.options import flag, json_option, option, repeatable
from supervisor.cli.prepare import terminal_callbacks
from supervisor.cli.printing import say, say_json, warn
from supervisor.cli.wrapper_preview import accepted_grants, proposal_options, show_wrapper

if TYPE_CHECKING:
    from supervisor.importer.values import BareServer
    from supervisor.store.grants import Grant


@click.command()
@grant_options("NAME=VALUE")
@click.argument("words", metavar="-- COMMAND [ARG]... | URL", nargs=-1, required=True)
@repeatable("--header", "'NAME: VALUE'", "Send this HTTP header to the URL.", "headers")
@option("--transport", None, "The URL's transport.", type=click.Choice(["http", "sse"]))
@option("--cwd", "DIR", "Start the command in this folder.")
@option("--sandbox", None, "Run it with no sandbox, as docker needs.", type=click.Choice(["none"]))
@flag("--public", "Go on although the command or URL seems to hold a credential.")
@proposal_options
@json_option
def add(plugin: str, config: str | None, as_json: bool, **options: Any) -> int:
    """Make a plugin from an MCP server's command or URL.

    The plugin is named PLUGIN. It is installed, and its npx or uvx packages are fetched. It gets
    the rights that the options name, as with `plugsup grant`.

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
        show_wrapper(report, err=as_json)
        if not options["dry_run"]:
            accepted = [*accepted_grants(plan, options["grants"], options["yes"]), *given]
            report |= results.apply_plan(plan, planner, accepted, terminal_callbacks())
    if as_json:
        say_json(report)
    elif report["state"] == "installed":
        say(f"{plugin} is installed. Restart or reload a running plugsup to use it.")
        for command in results.follow_up_commands(plan, report, config):
            say(f"  It may need: {command}")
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
