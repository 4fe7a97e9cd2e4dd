"""The `plugsup` command: parse, call, print.

MODULES says where each command is. They share `printing`, `choosing`, and `running` for a kernel.

A command imports what it needs when it runs, so that `check` works where the kernel does not.
"""

import atexit
import gc
import importlib
import io
import os
import sys
from typing import NoReturn

import click

from supervisor.cli.printing import warn
from supervisor.version import VERSION

# Each command, by the module that defines a function of its name. Where Python has a use for
# that name, the function's ends in an underscore.
MODULES = {
    "check": ("check",),
    "serve": ("serve", "call"),
    "tools": ("tools",),
    "agent": ("run",),
    "flow": ("flow",),
    "init": ("init",),
    "doctor": ("doctor",),
    "install": ("install", "update"),
    "inventory": ("list", "remove"),
    "prepare": ("prepare",),
    "add": ("add",),
    "import_servers": ("import",),
    "grant": ("grant", "revoke"),
    "secret": ("secret",),
    "trust": ("trust",),
    "audit": ("audit",),
    "login": ("login", "logout"),
    "token": ("token",),
    "daemon": ("daemon", "connect"),
    "control": ("status", "logs", "restart", "eject", "restore", "reload", "describe"),
    "top": ("top",),
    "service": ("service",),
}
_MODULE_BY_COMMAND = {name: module for module, names in MODULES.items() for name in names}


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULE_BY_COMMAND)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULE_BY_COMMAND:
            return None
        module = importlib.import_module(f"{__name__}.{_MODULE_BY_COMMAND[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_", None) or getattr(module, cmd_name)
        if ctx.resilient_parsing:  # A shell is completing.
            from supervisor.cli.completion import add_completion

            add_completion(command)
        return command


@click.group(cls=_LazyCommandGroup)
@click.version_option(VERSION, prog_name="plugsup")
def plugsup() -> None:
    """Run untrusted Agent Plugins in sandboxed, supervised processes."""


def main() -> None:
    # Collecting while modules load, and again at the exit, took a fifth of a short command.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    run(sys.argv[1:])


def run(arguments: list[str]) -> NoReturn:
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115  It is None if it was closed.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(plugsup(arguments, prog_name="plugsup", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as usage:
        usage.show()
        sys.exit(usage.exit_code)
    except click.ClickException as failure:
        context = getattr(failure, "ctx", None)
        hint = f" See `{context.command_path} --help`." if context else ""
        warn(failure.format_message() + hint)
        sys.exit(failure.exit_code)
    except click.Abort:
        sys.exit(130)
    except OSError as fault:
        warn(": ".join(map(str, filter(None, (fault.filename, fault.strerror or fault)))))
        sys.exit(1)
