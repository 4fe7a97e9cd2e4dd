"""`plugsup token create`, `list` and `remove`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from supervisor.cli.errors import as_failure, require_linux
from supervisor.cli.options import flag, option
from supervisor.cli.terminal import json_option, say, say_json, say_table

if TYPE_CHECKING:
    from supervisor.store.tokens import Token, TokenStore

_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True)


@click.group()
def token() -> None:
    """Manage the tokens that HTTP clients of the daemon need.

    They are bearer tokens, for `plugsup daemon --http`.
    """


@contextmanager
def _store() -> Iterator["TokenStore"]:
    require_linux()
    from supervisor.store import state_path
    from supervisor.store.tokens import TokenError, TokenStore

    with as_failure(TokenError):
        yield TokenStore(state_path())


def _token_report(token: "Token") -> dict[str, object]:
    return {"name": token.name, "workspace": token.workspace, "created": token.created}


@token.command("create")
@click.argument("name")
@option("--workspace", "DIR", "What ${WORKSPACE} means for its holder.", type=_FOLDER)
@flag("--stdin", "Store a token that was made elsewhere, and is read from stdin.", "from_stdin")
@json_option
def create_token(name: str, workspace: str | None, from_stdin: bool, as_json: bool) -> None:
    """Make a token named NAME, and print it just this once."""
    with _store() as store:
        from supervisor.store.tokens import TOKEN_NAME, generate_token

        if not TOKEN_NAME.fullmatch(name):
            raise click.UsageError("A name is up to 64 letters, digits and _.-")
        if workspace and os.fsencode(workspace).decode(errors="replace") != workspace:
            raise click.UsageError("The workspace's path is not UTF-8.")
        value = _read_value() if from_stdin else generate_token()
        created = store.add(name, value, workspace)
    if as_json:
        say_json({**_token_report(created), "token": None if from_stdin else value})
    elif not from_stdin:
        say(value)
        say("It is shown only now. Send it as `Authorization: Bearer TOKEN`.", err=True)


def _read_value() -> str:
    if sys.stdin.isatty():
        return str(click.prompt("Token", hide_input=True, err=True)).strip()
    return sys.stdin.buffer.read(1024).decode("utf-8-sig", "replace").strip()


@token.command("list")
@json_option
def list_tokens(as_json: bool) -> None:
    """List the tokens. Their values are not stored."""
    with _store() as store:
        tokens = store.all()
    if as_json:
        say_json({"tokens": list(map(_token_report, tokens))})
    else:
        say_table([[entry.name, entry.created, entry.workspace or ""] for entry in tokens])


@token.command("remove")
@click.argument("name")
def remove_token(name: str) -> None:
    """Delete a token, and end its sessions in a running daemon."""
    with _store() as store:
        store.remove(name)
