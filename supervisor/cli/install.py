"""`plugsup install` and `update`."""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.grant import grant
from supervisor.cli.options import (
    CommandFunction,
    config_option,
    expected_errors,
    require_consent,
    yes_option,
)
from supervisor.cli.printing import json_option, say, say_json, warn

if TYPE_CHECKING:
    from supervisor.bundle.marketplace import Marketplace
    from supervisor.install.installer import Installer


def _options(command: CommandFunction) -> CommandFunction:
    seconds = click.FloatRange(0, 86_400, min_open=True)
    options: list[Callable[[CommandFunction], CommandFunction]] = [
        json_option,
        config_option,
        click.option("--timeout", type=seconds, default=600, help="Seconds for each step; 600."),
        click.option("--max-size", metavar="SIZE", default="1G", help="Of its files; 1G."),
        click.option("--no-prepare", is_flag=True, help="Do not fetch npx and uvx packages."),
        yes_option,
        click.option("--ref", metavar="REF", help="A branch, tag or commit."),
    ]
    for option in options:
        command = option(command)
    return command


@click.command()
@click.argument("source")
@click.option("--plugin", "entry", metavar="NAME", help="Which one, of a marketplace.")
@click.option("--subdir", metavar="FOLDER", help="Where in SOURCE the plugin is.")
@_options
def install(
    source: str, entry: str | None, subdir: str | None, ref: str | None, **options: Any
) -> int:
    """Install a plugin from a folder, an archive or a git URL[#REF[:FOLDER]].

    --yes accepts the install. It grants nothing.
    """
    with expected_errors():
        from msgspec.structs import replace

        from supervisor.install.source import parse_source

        installer = _installer(**options)
        wanted = replace(parse_source(source, ref, subdir), plugin=entry or "")
        facts = installer.install(wanted, functools.partial(_choose, as_json=options["as_json"]))
    return _conclude(facts, options)


@click.command()
@click.argument("plugins", metavar="[NAME]...", nargs=-1)
@click.option("--rollback", is_flag=True, help="Go back to the release before.")
@_options
def update(plugins: tuple[str, ...], rollback: bool, ref: str | None, **options: Any) -> int:
    """Fetch installed plugins again, from their recorded sources. Without NAME, all of them."""
    if ((rollback or ref) and len(plugins) != 1) or (rollback and ref):
        raise click.UsageError("--rollback and --ref each take one NAME, and not each other.")
    with expected_errors():
        installer, status = _installer(**options), 0
    if not (names := plugins or installer.updatable_names()):
        say("Nothing is installed that has a source to update from.", err=options["as_json"])
    for name in names:
        try:
            with expected_errors():
                facts = installer.roll_back(name) if rollback else installer.update(name, ref)
            status |= _conclude(facts, options)
        except click.ClickException as failure:
            warn(f"{name}: {failure.message}")
            status = 1
    return status


def _installer(
    config: str | None, yes: bool, as_json: bool, no_prepare: bool, max_size: str, timeout: float
) -> "Installer":
    from supervisor.cli.install_preview import show_preview
    from supervisor.cli.prepare import terminal_callbacks
    from supervisor.install import changes
    from supervisor.install.budget import InstallBudget
    from supervisor.install.installer import Installer
    from supervisor.quota import parse_size
    from supervisor.store.config import open_config

    def ask(question: str, facts: dict[str, Any]) -> None:
        try:
            require_consent(question, yes)
        except click.ClickException:
            if as_json:
                say_json(facts | {"outcome": "declined", "path": None, "prepared": []})
            raise

    user, showing = terminal_callbacks(), functools.partial(show_preview, err=as_json)
    try:
        budget = InstallBudget(parse_size(max_size), timeout, on_progress=user.on_progress)
    except ValueError:
        raise click.UsageError("--max-size takes a size such as 500M or 2G.") from None
    changes.clean_up()
    return Installer(open_config(config), budget, user, showing, ask, prepares=not no_prepare)


def _choose(marketplace: "Marketplace", as_json: bool) -> str:
    listed = marketplace.plugins
    if not listed:
        raise click.ClickException("that is a marketplace which lists no plugins")
    if len(listed) == 1:
        return listed[0].name
    if as_json:
        plugins = [{k: getattr(p, k) for k in ("name", "description", "problem")} for p in listed]
        say_json({"marketplace": marketplace.name, "plugins": plugins})
    else:
        say(f"The marketplace {marketplace.name} lists:")
        for number, each in enumerate(listed, 1):
            about = f"cannot be installed: {each.problem}" if each.problem else each.description
            say(f"{number:4}  {each.name}  {about[:120]}".rstrip())
    if as_json or not sys.stdin.isatty():
        raise click.ClickException("that is a marketplace. Choose from it with --plugin NAME")
    number = click.prompt("Which number?", type=click.IntRange(1, len(listed)), err=True)
    return listed[int(number) - 1].name


def _conclude(facts: dict[str, Any], options: dict[str, Any]) -> int:
    """Say what is left to do, and on a terminal offer to."""
    from supervisor.store.config import open_config

    as_json, name = options["as_json"], facts["name"]
    if as_json:
        say_json(facts)
    status = int(any(each["state"] == "failed" for each in facts["prepared"]))
    if facts["outcome"] == "unchanged":
        say(f"{name} {'still lacks packages' if status else 'is up to date'}.", err=as_json)
        return status
    with expected_errors():
        handle = open_config(options["config"]).command_handle(facts["path"])
    say(f"{name} is {facts['outcome'].replace('_', ' ')}.", err=as_json)
    if facts["outcome"] != "installed":
        advice = f"Tools that have changed are withheld until `plugsup trust {handle}`."
        say(f"A running daemon takes it up at `plugsup reload`. {advice}", err=as_json)
    is_granted = False
    if facts["requested"] and sys.stdin.isatty() and not as_json:
        try:
            with suppress(click.Abort):
                context, config = click.get_current_context(), options["config"]
                # By its path, since its name may be the key of another plugin's entry.
                root = facts["path"]
                is_granted = not context.invoke(grant, plugin=root, config=config, requested=True)
        except click.ClickException as refusal:
            say(f"No grants: {refusal.message}.")
    if facts["requested"] and not is_granted:
        say(f"To grant what it asks for: plugsup grant {handle} --requested", err=as_json)
    for variable in facts["variables"]:
        say(f"To set what it needs: plugsup grant {handle} --env {variable}=VALUE", err=as_json)
    return status
