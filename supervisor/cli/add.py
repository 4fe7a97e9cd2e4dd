"""`plugsup add`."""

import os
import re
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli import wrappers
from supervisor.cli.choosing import expecting_faults, yes_option
from supervisor.cli.granting import grant_options, grants_of
from supervisor.cli.printing import complain, json_option, say, say_json

if TYPE_CHECKING:
    from supervisor.clients.values import Server
    from supervisor.store.editing import Grant


@click.command(options_metavar="[OPTIONS]")
@grant_options("NAME=VALUE")
@click.argument("words", metavar="-- COMMAND [ARG]... | URL", nargs=-1, required=True)
@click.option("--header", "headers", metavar="'NAME: VALUE'", multiple=True, help="For a URL.")
@click.option("--transport", type=click.Choice(["http", "sse"]), help="For a URL.")
@click.option("--cwd", metavar="DIR", help="The command's working folder.")
@click.option("--sandbox", type=click.Choice(["none"]), help="Run it unconfined, as docker must.")
@click.option("--public", is_flag=True, help="What looks like a credential in its words is none.")
@wrappers.grant_option
@yes_option
@wrappers.dry_run_option
@json_option
def add(plugin: str, config: str | None, as_json: bool, **options: Any) -> int:
    """Wrap a bare MCP server as a plugin named PLUGIN, install it and prepare it.

    \b
    plugsup add files --write ~/docs -- npx -y @modelcontextprotocol/server-filesystem ~/docs
    plugsup add api https://api.example.com/mcp
    """
    with expecting_faults():
        from supervisor.clients.adopting import Adopter, plugin_name
        from supervisor.clients.values import UnfitError
        from supervisor.clients.wrapping import Wrapping
        from supervisor.install import InstallError, check_name
        from supervisor.store.config import open_config
        from supervisor.store.judging import judge

        if plugin != plugin_name(plugin):
            raise click.UsageError("The name comes first: up to 40 of a-z, 0-9 and inner -.")
        settings = open_config(config)
        server, given = _server(plugin, options)
        try:
            plain = {g.entry: g.value for g in given if g.key == "env" and "{" not in g.value}
            wrapper = Wrapping(settings).wrap(server, public=options["public"], granted=plain)
            adopter = Adopter(settings)
            adoption = adopter.plan_as(plugin, wrapper, given)
            check_name(plugin, adoption.label, config)
        except (UnfitError, InstallError) as fault:
            raise click.ClickException(f"{plugin} was not added: {fault}") from None
        if wrapper.is_container and not options["sandbox"]:
            message = f"{wrapper.package} cannot be confined, since it can do all that you can"
            raise click.ClickException(f"{message}. To accept that, add --sandbox none")
        judge(given, None, settings)
        result = wrappers.facts(adoption, adopter)
        wrappers.show(result, err=as_json)
        if not options["dry_run"]:
            accepted = [*wrappers.accepts(adoption, options["grants"], options["yes"]), *given]
            wrappers.carry_out(adoption, adopter, accepted, settings.file, result)
    if as_json:
        say_json(result)
    elif result["state"] == "installed":
        say(f"{plugin} is installed. A plugsup that is running needs a restart or a reload.")
        for command in wrappers.what_is_left(adoption, result, config):
            say(f"  It may need: {command}")
    if result["error"]:
        complain(f"{plugin}: {result['error']}")
    return 1 if result["error"] else 0


def _server(name: str, options: dict[str, Any]) -> tuple["Server", list["Grant"]]:
    """The server, and the grants that the options spell out. A literal credential is neither's."""
    from supervisor.clients.adopting import SERVER
    from supervisor.clients.credentials import beside_holes, looks_secret
    from supervisor.clients.values import Server
    from supervisor.kernel.secrets import named_in_text
    from supervisor.store.editing import Grant, switch

    words, env, headers = options["words"], {}, {}
    url = words[0] if re.match("https?://", words[0]) else ""
    if any("=" not in each for each in options["env"]):
        raise click.UsageError("--env takes NAME=VALUE.")
    if any(":" not in each for each in options["headers"]):
        raise click.UsageError("--header takes 'NAME: VALUE'.")
    if url and (words[1:] or options["cwd"] or options["env"]):
        raise click.UsageError("A URL takes no arguments, --cwd or --env.")
    if not url and (options["headers"] or options["transport"]):
        raise click.UsageError("--header and --transport are for a URL.")
    if any(named_in_text(word) or "${WORKSPACE}" in word for word in words):
        raise click.UsageError("Placeholders are filled in only in --env and --header.")
    grants = [switch("sandbox")] if options["sandbox"] else []
    for grant in grants_of(options):
        if grant.key == "env" and looks_secret(*grant[1:]) and not named_in_text(grant.value):
            env[grant.entry] = grant.value
        else:
            grants.append(grant)
    for line in options["headers"]:
        header, value = map(str.strip, line.split(":", 1))
        if named_in_text(value):
            grants.append(Grant("headers", SERVER, f"{header}: {value}"))
        else:
            headers[header] = value
    for grant in grants:
        if named_in_text(grant.value) and beside_holes(
            re.sub(r"\{\{cred:.*?\}\}", "\0", grant.value)
        ):
            raise click.UsageError(
                "A credential beside {{cred:NAME}} would be stored in the clear."
            )
    sse = options["transport"] and options["transport"] == "sse"
    argv = () if url else words
    server = Server(name, argv, url, sse, env, headers, cwd=options["cwd"], project=os.getcwd())
    return server, grants
