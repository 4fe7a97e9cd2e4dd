"""`plugsup service install` and `uninstall`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from supervisor.cli.options import config_option, expected_errors
from supervisor.cli.printing import say, say_text, warn
from supervisor.cli.serve import folders_argument

system_option = click.option("--system", is_flag=True, help="For the machine, not for you alone.")
root_option = click.option("--root", metavar="DIR", default="/", help="Put this before each path.")


@click.group()
def service() -> None:
    """Have systemd run the daemon."""


@service.command()
@folders_argument
@system_option
@config_option
@click.option("--http", metavar="ADDR", help="Also serve HTTP there.")
@click.option("--print", "only_print", is_flag=True, help="Show the files, and write nothing.")
@root_option
def install(
    folders: tuple[str, ...],
    system: bool,
    config: str | None,
    http: str | None,
    only_print: bool,
    root: str,
) -> int:
    """Write a hardened service and its socket, and say how to start them."""
    with _expecting_faults():
        from supervisor.daemon import units

        layout, environment = (
            units.UnitLayout(system, root),
            units.unit_environment(os.environ, system),
        )
        arguments, unshares = _arguments(folders, config, http), system or units.can_unshare()
        texts = units.render(
            units.UnitOptions(system, sys.executable, arguments, environment, unshares)
        )
        for name in sorted(os.environ.keys() - environment.keys()):
            if name.lower() in ("http_proxy", "https_proxy", "all_proxy") and os.environ[name]:
                warn(f"{name} holds a login, so it is left out. Put it in an EnvironmentFile")
        if not unshares:
            warn("you may not make user namespaces here, so the unit is less hardened")
        if only_print:
            for kind, path in layout.paths.items():
                say(f"# {path}")
                say_text(texts[kind] + "\n")
            return 0
        for path in units.install(layout, texts):
            say(f"Wrote {path}")
    _say_what_is_next(system)
    return 0


def _say_what_is_next(system: bool) -> None:
    from supervisor.daemon.units import GROUP

    systemctl = _systemctl(system)
    prepare = ["systemd-sysusers plugsup.conf", "systemd-tmpfiles --create plugsup.conf"] * system
    start = ["daemon-reload", "enable plugsup.service", "restart plugsup.service"]
    _advise("To start it:", *prepare, *(f"{systemctl} {verb}" for verb in start))
    if system:
        _advise("To let a user connect:", f"usermod --append --groups {GROUP} NAME")
        return
    _advise("To keep it running when you log out, turn lingering on:", "loginctl enable-linger")
    if os.environ.get("PLUGSUP_HOME"):
        export = "export PLUGSUP_SOCKET=$XDG_RUNTIME_DIR/plugsup/daemon.sock"
        _advise("With PLUGSUP_HOME set, commands look for the daemon there unless you:", export)


@service.command()
@system_option
@root_option
def uninstall(system: bool, root: str) -> int:
    """Remove what `install` wrote. The config, the state and the account stay."""
    with _expecting_faults():
        from supervisor.daemon import units

        removed = units.uninstall(units.UnitLayout(system, root))
    for path in removed:
        say(f"Removed {path}")
    if removed:
        verbs = "stop plugsup.socket plugsup.service", "daemon-reload"
        _advise("To stop it:", *(f"{_systemctl(system)} {verb}" for verb in verbs))
    else:
        say(f"No {'system' if system else 'user'} service is installed.")
    return 0


def _arguments(folders: tuple[str, ...], config: str | None, http: str | None) -> tuple[str, ...]:
    """Checked now: later, a mistake would only show in the journal."""
    from supervisor.bundle import DiskFileSystem, Rejection, load_agent_plugin
    from supervisor.store import load_config

    for folder in folders:
        if isinstance(loaded := load_agent_plugin(DiskFileSystem(), folder), Rejection):
            raise click.ClickException(f"{folder} is no usable plugin: {loaded.message}")
    words = [os.path.abspath(folder) for folder in folders]
    if config is not None:
        words += ["--config", load_config(config).file]
    if http is not None:
        from supervisor.gateway.http import HttpOptions

        try:
            HttpOptions(http).endpoint()
        except ValueError as fault:
            raise click.UsageError(f"{fault}.") from None
        words += ["--http", http]
    return tuple(words)


@contextmanager
def _expecting_faults() -> Iterator[None]:
    with expected_errors():
        from supervisor.daemon.units import ServiceError

        try:
            yield
        except ServiceError as fault:
            raise click.ClickException(str(fault)) from None


def _systemctl(system: bool) -> str:
    return "systemctl" if system else "systemctl --user"


def _advise(purpose: str, *commands: str) -> None:
    for line in ("", purpose, *(f"  {command}" for command in commands)):
        say(line)
