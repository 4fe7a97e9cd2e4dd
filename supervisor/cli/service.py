"""`plugsup service install` and `uninstall`: the daemon as a systemd service."""

import os
import sys

import click

from supervisor.cli.errors import as_failure, as_usage_error, expected_errors, require_linux
from supervisor.cli.options import config_option, flag, folders_argument, option
from supervisor.cli.terminal import say, say_text, warn

system_option = flag("--system", "Use the service for the whole machine, not that for your user.")
root_option = option("--root", "DIR", "Treat DIR as /, to build a package or image.", default="/")


@click.group()
def service() -> None:
    """Set up the daemon as a systemd service."""


@service.command()
@folders_argument
@system_option
@config_option
@option("--http", "ADDR", "Have the daemon also serve HTTP, at PORT or HOST:PORT.")
@flag("--print", "Print the unit files, and write nothing.", "only_print")
@root_option
def install(
    folders: tuple[str, ...],
    system: bool,
    config: str | None,
    http: str | None,
    only_print: bool,
    root: str,
) -> None:
    """Write the systemd units, and say how to start them.

    DIR is a plugin's folder for the daemon to serve. With none, it serves all your plugins.
    """
    require_linux()
    from supervisor.daemon import units

    with expected_errors(), as_failure(units.ServiceError):
        layout = units.UnitLayout(system, root)
        environment = units.unit_environment(os.environ, system)
        arguments = _daemon_arguments(folders, config, http)
        unshares = system or units.can_unshare()
        options = units.UnitOptions(system, sys.executable, arguments, environment, unshares)
        texts = units.render(options)
        for name in sorted(os.environ.keys() - environment.keys()):
            if name.lower() in ("http_proxy", "https_proxy", "all_proxy") and os.environ[name]:
                warn(f"{name} holds a login, so it is left out. Put it in an EnvironmentFile")
        if not unshares:
            warn("you may not make user namespaces here, so the unit is less hardened")
        if only_print:
            for kind, path in layout.paths.items():
                say(f"# {path}")
                say_text(texts[kind] + "\n")
            return
        for path in units.install(layout, texts):
            say(f"Wrote {path}")
    _say_next_steps(system)


def _say_next_steps(system: bool) -> None:
    from supervisor.daemon.units import GROUP

    systemctl = _systemctl(system)
    prepare = ["systemd-sysusers plugsup.conf", "systemd-tmpfiles --create plugsup.conf"]
    verbs = "daemon-reload", "enable plugsup.service", "restart plugsup.service"
    start = [f"{systemctl} {verb}" for verb in verbs]
    _advise("To start it:", *(prepare + start if system else start))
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
def uninstall(system: bool, root: str) -> None:
    """Remove the systemd units.

    The config, the state folder and the service's account stay.
    """
    require_linux()
    from supervisor.daemon import units

    with expected_errors(), as_failure(units.ServiceError):
        removed = units.uninstall(units.UnitLayout(system, root))
    for path in removed:
        say(f"Removed {path}")
    if removed:
        verbs = "stop plugsup.socket plugsup.service", "daemon-reload"
        _advise("To stop it:", *(f"{_systemctl(system)} {verb}" for verb in verbs))
    else:
        say(f"No {'system' if system else 'user'} service is installed.")


def _daemon_arguments(
    folders: tuple[str, ...], config: str | None, http: str | None
) -> tuple[str, ...]:
    """The unit's arguments, checked now because a mistake would later show only in the journal."""
    from supervisor.bundle import DiskFileSystem, Rejection, load_agent_plugin
    from supervisor.store import load_config

    for folder in folders:
        if isinstance(loaded := load_agent_plugin(DiskFileSystem(), folder), Rejection):
            raise click.ClickException(f"{folder} holds no usable plugin: {loaded.message}")
    words = [os.path.abspath(folder) for folder in folders]
    if config is not None:
        words += ["--config", load_config(config).file]
    if http is not None:
        from supervisor.gateway.http import HttpOptions

        with as_usage_error(ValueError):
            HttpOptions(http).endpoint()
        words += ["--http", http]
    return tuple(words)


def _systemctl(system: bool) -> str:
    return "systemctl" if system else "systemctl --user"


def _advise(purpose: str, *commands: str) -> None:
    for line in ("", purpose, *(f"  {command}" for command in commands)):
        say(line)
