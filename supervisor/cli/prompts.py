"""Ask the user questions, on stderr."""

import sys

import click

from supervisor.cli.printing import say


def require_consent(question: str, yes: bool) -> None:
    """Fail unless --yes was given, or the user agrees on a terminal."""
    if not yes and not sys.stdin.isatty():
        raise click.ClickException("nothing was changed. To accept the above, add --yes")
    if not yes and not click.confirm(question, err=True):
        raise click.ClickException("nothing was changed")


async def read_line(prompt: str) -> str | None:
    """Read a line without blocking the kernel. Returns None at the end of the input."""
    import trio

    click.echo(prompt, nl=False, err=True)
    await trio.lowlevel.wait_readable(sys.stdin)
    if not (line := sys.stdin.buffer.readline()):
        click.echo(err=True)
        return None
    return line.decode(errors="replace").strip()


def is_yes(line: str | None) -> bool:
    return (line or "").lower() in ("y", "yes")


async def ask_approval(question: str) -> bool:
    """Ask whether a tool call may run."""
    for line in question.split("\n"):
        say(line, err=True)
    return is_yes(await read_line("[y/N] "))
