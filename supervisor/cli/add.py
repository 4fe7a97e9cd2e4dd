"""`plugsup add`."""

import os
import re
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli import wrapper_preview
from supervisor.cli.grant import grant_options, parse_grants
from supervisor.cli.options import expected_errors, yes_option
from supervisor.cli.prepare import terminal_callbacks
from supervisor.cli.printing import json_option, say, say_json, warn

if TYPE_CHECKING:
    from supervisor.importer.values import BareServer
    from supervisor.store.grants import Grant


@click.command(options_metavar="[OPTIONS]")
@grant_options("NAME=VALUE")
@click.argument("words", metavar="-- COMMAND [ARG]... | URL", nargs=-1, required=True)
@click.option("--header", "headers", metavar="'NAME: VALUE'", multiple=True, help="For a URL.")
@click.option("--transport", type=click.Choice(["http", "sse"]), help="For a URL.")
@click.option("--cwd", metavar="DIR", help="The command's working folder.")
@click.option("--sandbox", type=click.Choice(["none"]), help="Run it unconfined, as docker must.")
@click.option("--public", is_flag=True, help="What looks like a credential in its words is none.")
@wrapper_preview.grant_option
@yes_option
@wrapper_preview.dry_run_option
@json_option
def add(plugin: str, config: str | None, as_json: bool, **options: Any) -> int:
    """Wrap a bare MCP server as a plugin named PLUGIN, install it and prepare it.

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
            raise click.UsageError("The name comes first: up to 40 of a-z, 0-9 and inner -.")
        adopter = ImportPlanner(settings := open_config(config))
        server, given = _server(plugin, options)
        try:
            adoption = command_line.plan_added_server(server, given, adopter, options["public"])
        except (CannotImportError, InstallError) as fault:
            raise click.ClickException(f"{plugin} was not added: {fault}") from None
        check_path_grants(given, None, settings)
        result = results.plan_report(adoption, adopter)
        wrapper_preview.show_wrapper(result, err=as_json)
        if not options["dry_run"]:
            accepted = [
                *wrapper_preview.accepted_grants(adoption, options["grants"], options["yes"]),
                *given,
            ]
            result |= results.apply_plan(adoption, adopter, accepted, terminal_callbacks())
    if as_json:
        say_json(result)
    elif result["state"] == "installed":
        say(f"{plugin} is installed. A plugsup that is running needs a restart or a reload.")
        for command in results.follow_up_commands(adoption, result, config):
            say(f"  It may need: {command}")
    if result["error"]:
        warn(f"{plugin}: {result['error']}")
    return 1 if result["error"] else 0


def _server(name: str, options: dict[str, Any]) -> tuple["BareServer", list["Grant"]]:
    """The server, and the grants that the options spell out."""
    from supervisor.importer.command_line import separate_credentials
    from supervisor.importer.values import BareServer, CannotImportError
    from supervisor.store.grants import switch_grant

    words = options["words"]
    url = words[0] if re.match("https?://", words[0]) else ""
    if any("=" not in each for each in options["env"]):
        raise click.UsageError("--env takes NAME=VALUE.")
    if any(":" not in each for each in options["headers"]):
        raise click.UsageError("--header takes 'NAME: VALUE'.")
    if url and (words[1:] or options["cwd"] or options["env"]):
        raise click.UsageError("A URL takes no arguments, --cwd or --env.")
    if not url and (options["headers"] or options["transport"]):
        raise click.UsageError("--header and --transport are for a URL.")
    sse = options["transport"] and options["transport"] == "sse"
    server = BareServer(
        name, () if url else words, url, sse, cwd=options["cwd"], project=os.getcwd()
    )
    grants = [switch_grant("sandbox")] if options["sandbox"] else []
    try:
        return separate_credentials(server, [*grants, *parse_grants(options)], options["headers"])
    except CannotImportError as fault:
        raise click.UsageError(f"{fault}.") from None
