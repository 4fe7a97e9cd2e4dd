"""`plugsup secret set`, `list` and `remove`."""

import os
import sys
from typing import TYPE_CHECKING

import click

from supervisor.cli.options import expected_errors
from supervisor.cli.printing import json_option, say, say_json

if TYPE_CHECKING:
    from supervisor.store import SecretStore


@click.group()
def secret() -> None:
    """Keep secrets for plugins. `plugsup grant PLUGIN --secret NAME` hands one over."""


def _store() -> "SecretStore":
    from supervisor.store import SecretStore, state_path

    return SecretStore(os.path.realpath(state_path()), os.environ)


# Further words are let through, so that click does not quote a value in its complaint.
@secret.command("set", context_settings={"allow_extra_args": True})
@click.argument("name")
@click.option("--file", "in_file", is_flag=True, help="Use the 0600 file, even with a keyring.")
@click.pass_context
def set_secret(context: click.Context, name: str, in_file: bool) -> int:
    """Store a secret. Its value is asked for, or read from stdin."""
    if context.args or "=" in name:
        raise click.UsageError("Give only the name: a value here would show in `ps`.")
    with expected_errors():
        from supervisor.store.normalizing import normalize_grant
        from supervisor.store.secrets import MAX_SECRET_BYTES, decode_secret_file

        try:
            normalize_grant("secrets", name, "/")
        except ValueError as fault:
            raise click.UsageError(f"{fault}.") from None
        if sys.stdin.isatty():
            content = os.fsencode(click.prompt(name, hide_input=True, err=True))
        else:
            content = sys.stdin.buffer.read(MAX_SECRET_BYTES + 3)
        place = _store().set(name, decode_secret_file(name, content), in_file=in_file)
    say(f"{name} is stored in the {place}.")
    return 0


@secret.command("list")
@json_option
def list_secrets(as_json: bool) -> int:
    """Name the stored secrets. No command prints a value."""
    with expected_errors():
        places = _store().locations()
    if as_json:
        say_json({"secrets": [{"name": name, "store": place} for name, place in places.items()]})
    else:
        for name, place in places.items():
            say(f"{name:{max(map(len, places))}}  {place}")
    return 0


@secret.command("remove")
@click.argument("name")
def remove_secret(name: str) -> int:
    """Delete a stored secret."""
    with expected_errors():
        _store().remove(name)
    return 0
