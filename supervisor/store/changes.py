"""The record of the changes that commands have made, by which a running plugsup follows them.

In the state folder, `changes.json` holds {"version": 1, "secrets": {NAME: token}, "plugins":
{digest: token}}. Every command that changes something writes the file anew. A token is random,
and is replaced when something changes that a reload cannot see in the config or in a plugin's
files: a secret's value, a login or prepared packages. The file can be deleted at any time.
"""

import os
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from supervisor.durable import locked, name_digest, write_atomically
from supervisor.versioned import FormatError, read_versioned

FORMAT = 1
# How often a running plugsup looks at the file.
FOLLOW_SECONDS = 0.5


class ChangeRecord(Struct, frozen=True):
    """The content of changes.json. `plugins` is keyed by the digest of each identity."""

    version: int = FORMAT
    secrets: dict[str, str] = {}
    plugins: dict[str, str] = {}

    def revision_of(self, identity: str, secrets: Iterable[str]) -> tuple[str, ...]:
        """A value that changes when this plugin is renewed, or one of these secrets changes."""
        tokens = [self.secrets.get(name, "") for name in sorted(secrets)]
        return self.plugins.get(name_digest(identity), ""), *tokens


def read_changes(state: str) -> ChangeRecord:
    """The record, or an empty one if it cannot be read. That costs at most some restarts."""
    try:
        return read_versioned(_path(state), ChangeRecord, FORMAT)
    except (OSError, FormatError):
        return ChangeRecord()


def record_change(state: str, secrets: Iterable[str], identities: Iterable[str]) -> None:
    """Note a change, with the secrets and the plugins whose processes are now out of date."""
    token = os.urandom(8).hex()
    with locked(state, "changes.lock"):
        old = read_changes(state)
        new = ChangeRecord(
            secrets=old.secrets | dict.fromkeys(secrets, token),
            plugins=old.plugins | dict.fromkeys(map(name_digest, identities), token),
        )
        write_atomically(_path(state), msgspec.json.encode(new))


class ChangeWatch:
    """Tells whether a command has recorded a change since this was made, or last caught up."""

    def __init__(self, state: str) -> None:
        self._path = _path(state)
        self._seen = self._stamp()

    @property
    def is_behind(self) -> bool:
        return self._stamp() != self._seen

    def catch_up(self) -> None:
        self._seen = self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns


def _path(state: str) -> str:
    return os.path.join(state, "changes.json")
