"""What `run`, `flow run` and `call` share: options, the person's typing, and how to go on."""

import json
import os
import shlex
import sys
from collections.abc import Container
from typing import TYPE_CHECKING

import click

from supervisor.text import printable

if TYPE_CHECKING:
    from supervisor.agent.models.interface import Model

plugin_option = click.option(
    "--plugin", "folders", metavar="DIR", multiple=True, help="A plugin; may repeat."
)


def resolve_models(names: list[str], window: int | None = None) -> list["Model"]:
    from supervisor.agent import ModelError, resolve_model
    from supervisor.store import SecretStore
    from supervisor.store.locations import state_path

    find = SecretStore(state_path(), os.environ).find
    try:
        return [resolve_model(name, window=window, find_secret=find) for name in names]
    except ModelError as fault:
        raise click.ClickException(str(fault)) from None


async def read_line(prompt: str) -> str | None:
    """None at the end of the input."""
    import trio

    click.echo(prompt, nl=False, err=True)
    await trio.lowlevel.wait_readable(sys.stdin)
    if not (line := sys.stdin.buffer.readline()):
        click.echo(err=True)
    return line.decode(errors="replace").strip() if line else None


def is_yes(line: str | None) -> bool:
    return (line or "").lower() in ("y", "yes")


def shorten(text: str, limit: int = 100) -> str:
    return printable(" ".join(text[: 4 * limit].split()), limit)


def command_with_same_options(words: list[str], leaving_out: Container[str]) -> str:
    """These words, and then the options that the present command was given."""
    context, words = click.get_current_context(), ["plugsup", *words]
    for option in context.command.params:
        if option.name not in leaving_out and (value := context.params[option.name or ""]):
            for each in value if isinstance(value, tuple) else [value]:
                text = json.dumps(each) if isinstance(each, dict) else str(each)
                words += [option.opts[0]] if each is True else [option.opts[0], text]
    return shlex.join(words)
