"""The `plugsup` command: parse, call, print.

A command imports what it needs when it runs, so that `check` works where the kernel does not.
"""

import atexit
import gc
import sys
from typing import NoReturn

import click

from supervisor.cli.audit import audit
from supervisor.cli.check import check
from supervisor.cli.doctor import doctor
from supervisor.cli.granting import grant, revoke
from supervisor.cli.printing import complain
from supervisor.cli.secret import secret
from supervisor.cli.serving import call, serve, tools
from supervisor.cli.trust import trust
from supervisor.version import VERSION


@click.group(commands=[check, serve, tools, call, doctor, grant, revoke, secret, trust, audit])
@click.version_option(VERSION, prog_name="plugsup")
def plugsup() -> None:
    """Run untrusted Agent Plugins in sandboxed, supervised processes."""


def main() -> None:
    # Collecting while modules load, and again at the exit, took a fifth of a short command.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    run(sys.argv[1:])


def run(arguments: list[str]) -> NoReturn:
    try:
        sys.exit(plugsup(arguments, prog_name="plugsup", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as usage:
        usage.show()
        sys.exit(usage.exit_code)
    except click.ClickException as failure:
        context = getattr(failure, "ctx", None)
        hint = f" See `{context.command_path} --help`." if context else ""
        complain(failure.format_message() + hint)
        sys.exit(failure.exit_code)
    except click.Abort:
        sys.exit(130)
    except OSError as fault:
        complain(str(fault))
        sys.exit(1)
