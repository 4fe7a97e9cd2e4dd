"""The random secret from which each server's key for its views is derived.

It is stored, since clients keep a view and its URI for longer than a daemon runs. In the state
folder, `view-key.json` holds {"version": 1, "secret": ...}, and can be deleted.
"""

import os
from contextlib import suppress
from functools import cache

import msgspec
from msgspec import Struct

from supervisor.durable import locked, write_atomically
from supervisor.versioned import DamagedError, FormatError, read_versioned

FORMAT = 1


class _ViewKeyFile(Struct):
    """The content of the file."""

    version: int
    secret: str


@cache
def view_secret(state: str) -> bytes:
    """The secret, made on first use. If it cannot be stored, it lasts as long as this process."""
    path, secret = os.path.join(state, "view-key.json"), os.urandom(32).hex()
    with suppress(OSError, FormatError), locked(state, "view-key.lock"):
        try:
            secret = read_versioned(path, _ViewKeyFile, FORMAT).secret
        except (FileNotFoundError, DamagedError):
            write_atomically(path, msgspec.json.encode(_ViewKeyFile(FORMAT, secret)))
    return secret.encode()
