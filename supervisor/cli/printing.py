"""Print a command's output. Control characters are escaped, so that a plugin's text stays text."""

import json
from collections.abc import Sequence

import click

from supervisor.text import printable


def say(line: str, *, err: bool = False) -> None:
    """Print one line on stdout, or with `err` on stderr."""
    click.echo(printable(line, len(line)), err=err)


def say_text(text: str) -> None:
    """Print text with its line breaks and tabs, and no other control character."""
    for line in text.replace("\r\n", "\n").removesuffix("\n").split("\n"):
        click.echo("\t".join(printable(part, len(part)) for part in line.split("\t")))


def say_table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in aligned columns, with "-" for None."""
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def say_json(value: object) -> None:
    click.echo(json.dumps(value))


def warn(message: str) -> None:
    click.echo(f"plugsup: {printable(message)}", err=True)


def shorten(text: str, limit: int = 100) -> str:
    """Make one printable line of about `limit` characters at most."""
    return printable(" ".join(text[: 4 * limit].split()), limit)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
