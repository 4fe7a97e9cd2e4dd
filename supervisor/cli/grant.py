"""`plugsup grant` and `revoke`."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from supervisor.bundle import Plugin, Rejection
from supervisor.cli.options import (
    CommandFunction,
    audit_decision,
    config_option,
    expected_errors,
    find_plugin_root,
    require_consent,
    yes_option,
)
from supervisor.cli.printing import json_option, say, say_json

if TYPE_CHECKING:
    from supervisor.store import Config
    from supervisor.store.grants import Grant


RESTART = "A plugsup that is running keeps its old grants until it is restarted or reloaded."


def grant_options(variable: str) -> Callable[[CommandFunction], CommandFunction]:
    def many(*names: str, metavar: str, help: str) -> Callable[[CommandFunction], CommandFunction]:
        return click.option(*names, metavar=metavar, multiple=True, help=help)

    def decorate(command: CommandFunction) -> CommandFunction:
        for option in (
            config_option,
            click.option("--gate", is_flag=True, help="A say on every call; if it is down, no."),
            many(
                "--power", "powers", metavar="NAME", help="A power, for its extensions and flows."
            ),
            click.option(
                "--private-copy",
                is_flag=True,
                help="A writable copy of its folder, to install into.",
            ),
            click.option("--sampling", is_flag=True, help="The use of your agent's model."),
            click.option("--network", type=click.Choice(["host"]), help="All of the network."),
            many("--env", metavar=variable, help="A variable."),
            many("--secret", "secrets", metavar="NAME", help="A secret, by its name."),
            many("--host", "hosts", metavar="HOST[:PORT]", help="A host, such as '*.example.com'."),
            many("--write", metavar="PATH", help="A folder or file to read and change."),
            many("--read", metavar="PATH", help="A folder or file to read, or '${WORKSPACE}'."),
            click.argument("plugin"),
        ):
            command = option(command)
        return command

    return decorate


@click.command()
@grant_options("NAME=VALUE")
@click.option("--requested", is_flag=True, help="What its manifest asks for, once you agree.")
@yes_option
@json_option
def grant(
    plugin: str, config: str | None, requested: bool, yes: bool, as_json: bool, **options: Any
) -> int:
    """Give PLUGIN, a name or a folder, more rights. With no option, show them."""
    if any("=" not in each for each in options["env"]):
        raise click.UsageError("--env takes NAME=VALUE.")
    with expected_errors():
        from supervisor.store import ungranted
        from supervisor.store.config import open_config
        from supervisor.store.desired_state import load_verified
        from supervisor.store.editing import adding, edit_plugin
        from supervisor.store.grant_checks import check_path_grants
        from supervisor.store.grants import Grant

        settings, grants = open_config(config), parse_grants(options)
        root = find_plugin_root(plugin, settings)
        if isinstance(loaded := load_verified(root, settings), Rejection):
            raise click.ClickException(f"{plugin} is no usable plugin: {loaded.message}")
        asked = [
            Grant(*each) for each in ungranted(loaded, settings.settings_for(root))
        ] * requested
        check_path_grants([*grants, *asked], loaded, settings)
        if asked:
            for each in asked:
                say(f"{loaded.name} asks for {describe_grant(each.key, each.entry)}", err=as_json)
            require_consent("Grant all of that?", yes)
        if grants := [*grants, *asked]:
            settings = edit_plugin(settings.file, root, loaded.name, adding(grants))
            audit_decision(settings, "grant", root, grants=[each[:2] for each in grants])
        _show(root, settings, loaded, bool(grants), as_json)
    return 0


@click.command()
@grant_options("NAME")
@click.option("--all", "everything", is_flag=True, help="All that it has.")
@json_option
def revoke(plugin: str, config: str | None, everything: bool, as_json: bool, **options: Any) -> int:
    """Take rights from PLUGIN."""
    if everything == any(options.values()):
        raise click.UsageError("Name what to revoke, or else give --all.")
    with expected_errors():
        from supervisor.store.config import open_config
        from supervisor.store.editing import edit_plugin, removing
        from supervisor.store.grants import grants_to_revoke, list_grants

        settings = open_config(config)
        root = find_plugin_root(plugin, settings)
        if root not in settings.key_by_root or settings.key_by_root[root] in settings.implied_keys:
            raise click.ClickException(f"{plugin} has no entry in {settings.file}, so no grants")
        entry = settings.settings_for(root)
        grants = (
            list_grants(entry) if everything else grants_to_revoke(parse_grants(options), entry)
        )
        settings = edit_plugin(settings.file, root, "", removing(grants))
        audit_decision(settings, "revoke", root, grants=[each[:2] for each in grants])
        _show(root, settings, None, True, as_json)
    return 0


def parse_grants(options: dict[str, Any]) -> list["Grant"]:
    from supervisor.store.grants import LIST_KEYS, Grant, switch_grant
    from supervisor.store.normalizing import normalize_grant

    grants = [Grant(key, entry) for key in LIST_KEYS for entry in options[key]]
    grants += [Grant("env", *each.split("=", 1)) for each in options["env"]]
    for position, each in enumerate(grants):
        try:
            # Here a path is relative to the shell's folder, and in the file to the file's.
            normal = normalize_grant(each.key, each.entry, os.getcwd())
        except ValueError as fault:
            raise click.UsageError(f"{fault}.") from None
        if not each.entry.startswith("~"):
            grants[position] = each._replace(entry=normal)
    switches = "network", "sampling", "gate", "private_copy"
    return grants + [switch_grant(key) for key in switches if options.get(key)]


def describe_grant(key: str, entry: str) -> str:
    from supervisor.extproto.methods import POWERS

    return f"the power {entry}, to {POWERS[entry]}" if key == "powers" else f"{key} {entry}"


def _show(root: str, config: "Config", plugin: Plugin | None, changed: bool, as_json: bool) -> None:
    from supervisor.store.grants import list_grants
    from supervisor.store.requested import ungranted, unset_variables

    settings = config.settings_for(root)
    asked = ungranted(plugin, settings) if plugin else []
    variables = unset_variables(plugin, settings) if plugin else []
    if as_json:
        keys = ("read", "write", "hosts", "network", "secrets", "env", "sampling", "sandbox")
        values = {key: getattr(settings, key) for key in (*keys, "powers", "gate", "private_copy")}
        values["headers"] = {server: list(table) for server, table in settings.headers.items()}
        say_json({"path": root, **values, "requested": asked, "variables": variables})
        return
    title = config.installed[root].name if root in config.installed else root
    say(f"{title}:" + " no grants" * (not list_grants(settings)))
    for key, entry, value in list_grants(settings):
        say(f"  {key:7} {entry}" + {"env": f"={value}", "headers": f": {value}"}.get(key, ""))
    for key, entry in asked:
        say(f"  asks for {describe_grant(key, entry)}")
    for name in variables:
        say(f"  needs a variable: --env {name}=VALUE")
    if changed:
        say(f"Saved in {config.file}. {RESTART}")
