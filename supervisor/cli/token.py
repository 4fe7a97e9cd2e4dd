"""`plugsup token create`, `list` and `remove`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from supervisor.cli.printing import json_option, require_linux, say, say_json

if TYPE_CHECKING:
    from supervisor.store.tokens import Token, TokenStore


@click.group()
def token() -> None:
    """Keep the bearer tokens that `plugsup daemon --http` accepts."""


@contextmanager
def _store() -> Iterator["TokenStore"]:
    require_linux()
    from supervisor.store import state_path
    from supervisor.store.tokens import TokenError, TokenStore

    try:
        yield TokenStore(state_path())
    except TokenError as fault:
        raise click.ClickException(str(fault)) from None


def _described(token: "Token") -> dict[str, object]:
    return {"name": token.name, "workspace": token.workspace, "created": token.created}


@token.command("create")
@click.argument("name")
@click.option(
    "--workspace",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    metavar="DIR",
    help="The folder that its holder works in.",
)
@click.option("--stdin", "given", is_flag=True, help="Read a token made on another machine.")
@json_option
def create_token(name: str, workspace: str | None, given: bool, as_json: bool) -> int:
    """Make a token and print it, this once."""
    with _store() as store:
        from supervisor.store.tokens import TOKEN_NAME, generate_token

        if not TOKEN_NAME.fullmatch(name):
            raise click.UsageError("A name is up to 64 letters, digits and _.-")
        if workspace and os.fsencode(workspace).decode(errors="replace") != workspace:
            raise click.UsageError("The workspace's path is not UTF-8.")
        value = _read_value() if given else generate_token()
        made = store.add(name, value, workspace)
    if as_json:
        say_json({**_described(made), "token": None if given else value})
    elif not given:
        say(value)
        say("It is shown only now. Send it as `Authorization: Bearer TOKEN`.", err=True)
    return 0


def _read_value() -> str:
    if sys.stdin.isatty():
        return str(click.prompt("Token", hide_input=True, err=True)).strip()
    return sys.stdin.buffer.read(1024).decode("utf-8-sig", "replace").strip()


@token.command("list")
@json_option
def list_tokens(as_json: bool) -> int:
    """Name the tokens. Their values are not stored."""
    with _store() as store:
        tokens = store.all()
    if as_json:
        say_json({"tokens": [_described(each) for each in tokens]})
    else:
        width = max((len(each.name) for each in tokens), default=0)
        for each in tokens:
            say(f"{each.name:{width}}  {each.created}  {each.workspace or ''}".rstrip())
    return 0


@token.command("remove")
@click.argument("name")
def remove_token(name: str) -> int:
    """Withdraw a token, and end its sessions in a running daemon."""
    with _store() as store:
        store.remove(name)
    return 0
