"""Everything that a command prints goes through here, so that a plugin's text stays text."""

import json
import sys

import click

from supervisor.text import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def say(line: str, *, err: bool = False) -> None:
    click.echo(printable(line, len(line)), err=err)


def say_text(text: str) -> None:
    """Keep its line breaks and tabs, and no other control character."""
    for line in text.replace("\r\n", "\n").removesuffix("\n").split("\n"):
        click.echo("\t".join(printable(part, len(part)) for part in line.split("\t")))


def say_json(value: object) -> None:
    click.echo(json.dumps(value))


def warn(message: str) -> None:
    click.echo(f"plugsup: {printable(message)}", err=True)


def require_linux() -> None:
    if sys.platform != "linux":
        raise click.ClickException("this needs Linux; only `plugsup check DIR` works here")
