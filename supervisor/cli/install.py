"""`plugsup install` and `plugsup update`."""

import functools
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from supervisor.cli.errors import expected_errors
from supervisor.cli.grant import grant
from supervisor.cli.options import combine, config_option, flag, json_option, option
from supervisor.cli.printing import say, say_json, warn
from supervisor.cli.prompts import require_consent

if TYPE_CHECKING:
    from supervisor.bundle.marketplace import Marketplace
    from supervisor.install.installer import Installer


_SECONDS = click.FloatRange(0, 86_400, min_open=True)
_install_options = combine(
    option("--ref", "REF", "Use this git branch, tag or commit, now and for later updates."),
    flag("--yes", "Agree to the install without being asked. This grants no rights."),
    flag("--no-prepare", "Do not fetch the packages of npx and uvx servers."),
    option("--max-size", "SIZE", "Refuse a source larger than this. Default: 1G.", default="1G"),
    option("--timeout", "SECONDS", "Time per step. Default: 600.", type=_SECONDS, default=600),
    config_option,
    json_option,
)


@click.command()
@click.argument("source")
@option("--plugin", "NAME", "If SOURCE is a marketplace, install this plugin of it.", "entry")
@option("--subdir", "FOLDER", "Take the plugin from this folder within SOURCE.")
@_install_options
def install(
    source: str, entry: str | None, subdir: str | None, ref: str | None, **options: Any
) -> int:
    """Install a plugin from a folder, an archive or git.

    SOURCE is a folder, the path or https URL of a zip or tar file, or a git URL, which may end in
    #REF or #REF:FOLDER. What the plugin holds and asks for is shown before you agree.
    """
    with expected_errors():
        from msgspec.structs import replace

        from supervisor.install.source import parse_source

        installer = _make_installer(**options)
        wanted = replace(parse_source(source, ref, subdir), plugin=entry or "")
        choose = functools.partial(_choose_from_marketplace, as_json=options["as_json"])
        report = installer.install(wanted, choose)
    return _print_outcome(report, options)


@click.command()
@click.argument("plugins", metavar="[NAME]...", nargs=-1)
@flag("--rollback", "Go back to the release that was installed before.")
@_install_options
def update(plugins: tuple[str, ...], rollback: bool, ref: str | None, **options: Any) -> int:
    """Update installed plugins from their sources.

    With no NAME, all of them are updated. What has changed is shown before you agree.
    """
    if ((rollback or ref) and len(plugins) != 1) or (rollback and ref):
        raise click.UsageError("--rollback and --ref each need one NAME, and exclude each other.")
    with expected_errors():
        installer, status = _make_installer(**options), 0
    if not (names := plugins or installer.updatable_names()):
        say("Nothing is installed that has a source to update from.", err=options["as_json"])
    for name in names:
        try:
            with expected_errors():
                report = installer.roll_back(name) if rollback else installer.update(name, ref)
            status |= _print_outcome(report, options)
        except click.ClickException as error:
            warn(f"{name}: {error.message}")
            status = 1
    return status


def _make_installer(
    config: str | None, yes: bool, as_json: bool, no_prepare: bool, max_size: str, timeout: float
) -> "Installer":
    from supervisor.cli.install_preview import show_preview
    from supervisor.cli.prepare import terminal_callbacks
    from supervisor.install import changes
    from supervisor.install.budget import InstallBudget
    from supervisor.install.installer import Installer
    from supervisor.quota import parse_size
    from supervisor.store.config import open_config

    def ask(question: str, report: dict[str, Any]) -> None:
        try:
            require_consent(question, yes)
        except click.ClickException:
            if as_json:
                say_json(report | {"outcome": "declined", "path": None, "prepared": []})
            raise

    user, show = terminal_callbacks(), functools.partial(show_preview, err=as_json)
    try:
        budget = InstallBudget(parse_size(max_size), timeout, on_progress=user.on_progress)
    except ValueError:
        raise click.UsageError("--max-size takes a size such as 500M or 2G.") from None
    changes.clean_up()
    return Installer(open_config(config), budget, user, show, ask, prepares=not no_prepare)


def _choose_from_marketplace(marketplace: "Marketplace", as_json: bool) -> str:
    entries = marketplace.plugins
    if not entries:
        raise click.ClickException("the source is a marketplace that lists no plugins")
    if len(entries) == 1:
        return entries[0].name
    if as_json:
        plugins = [{k: getattr(p, k) for k in ("name", "description", "problem")} for p in entries]
        say_json({"marketplace": marketplace.name, "plugins": plugins})
    else:
        say(f"The marketplace {marketplace.name} lists:")
        for number, entry in enumerate(entries, 1):
            about = f"cannot be installed: {entry.problem}" if entry.problem else entry.description
            say(f"{number:4}  {entry.name}  {about[:120]}".rstrip())
    if as_json or not sys.stdin.isatty():
        raise click.ClickException("the source is a marketplace. Choose with --plugin NAME")
    number = click.prompt("Which number?", type=click.IntRange(1, len(entries)), err=True)
    return entries[int(number) - 1].name


def _print_outcome(report: dict[str, Any], options: dict[str, Any]) -> int:
    """Say what was done and what is left, offer the grants on a terminal, and return the status."""
    from supervisor.store.config import open_config

    as_json, name = options["as_json"], report["name"]
    if as_json:
        say_json(report)
    status = 1 if any(server["state"] == "failed" for server in report["prepared"]) else 0
    if report["outcome"] == "unchanged":
        say(f"{name} {'still lacks packages' if status else 'is up to date'}.", err=as_json)
        return status
    with expected_errors():
        handle = open_config(options["config"]).command_handle(report["path"])
    say(f"{name} is {report['outcome'].replace('_', ' ')}.", err=as_json)
    if report["outcome"] != "installed":
        advice = f"Tools that have changed are withheld until `plugsup trust {handle}`."
        say(f"A running daemon uses it after `plugsup reload`. {advice}", err=as_json)
    is_granted = False
    if report["requested"] and sys.stdin.isatty() and not as_json:
        try:
            with suppress(click.Abort):
                # By its path, since its name may be the key of another plugin's entry.
                plugin = {"plugin": report["path"], "config": options["config"]}
                click.get_current_context().invoke(grant, **plugin, requested=True)
                is_granted = True
        except click.ClickException as refusal:
            say(f"No grants: {refusal.message}.")
    if report["requested"] and not is_granted:
        say(f"To grant what it asks for: plugsup grant {handle} --requested", err=as_json)
    for variable in report["variables"]:
        say(f"To set what it needs: plugsup grant {handle} --env {variable}=VALUE", err=as_json)
    return status
