"""Where secrets' values are: our store, then systemd's credentials, then our environment.

`secrets.json` in the state folder is {"version": 1, "secrets": {NAME: value or null}}. Null means
that the value is in the system keyring, which cannot be asked for a list.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

import msgspec
from msgspec import Struct

from supervisor.durable import locked, write_atomically

if TYPE_CHECKING:
    from keyring.backend import KeyringBackend

FORMAT = 1
MAX_SECRET_BYTES = 64 * 1024

SecretLocation: TypeAlias = Literal["keyring", "file"]


class SecretError(LookupError):
    """The message names the cause, and never a value."""


class _SecretsVersion(Struct):
    version: int


class _SecretsFile(_SecretsVersion):
    secrets: dict[str, str | None] = {}


class SecretStore:
    """Another `shelf` is a file and a part of the keyring of its own, which no grant can name."""

    def __init__(self, state: str, environ: Mapping[str, str], shelf: str = "secrets") -> None:
        self._state = state
        self._path = os.path.join(state, f"{shelf}.json")
        self._environ = environ
        # Each state folder has secrets of its own, in the one keyring.
        self._service = f"plugsup {state}" if shelf == "secrets" else f"plugsup-{shelf} {state}"

    def find(self, name: str) -> str:
        stored = self._read()
        if name in stored:
            value = stored[name] or self._from_keyring(name)
            return decode_secret(name, value.encode())
        folder = self._environ.get("CREDENTIALS_DIRECTORY")
        if folder and os.path.isfile(path := os.path.join(folder, name)):
            with _explaining(f"the credential {name} cannot be read"), open(path, "rb") as file:
                return decode_secret_file(name, file.read(MAX_SECRET_BYTES + 3))
        if name in self._environ:
            return decode_secret(name, os.fsencode(self._environ[name]))
        raise SecretError(f"the secret {name} is not set. Run `plugsup secret set {name}`")

    def locations(self) -> dict[str, SecretLocation]:
        return {
            name: "file" if value else "keyring" for name, value in sorted(self._read().items())
        }

    def set(self, name: str, value: str, *, in_file: bool = False) -> SecretLocation:
        with locked(self._state, "secrets.lock"):
            stored = self._read()
            keyring = None if in_file else _system_keyring()
            if keyring:
                with _explaining("the keyring refused it. Unlock it, or use --file"):
                    keyring.set_password(self._service, name, value)
            self._write({**stored, name: None if keyring else value})
            if not keyring and stored.get(name, "") is None:
                self._forget(name)
        return "keyring" if keyring else "file"

    def remove(self, name: str) -> None:
        with locked(self._state, "secrets.lock"):
            stored = self._read()
            if name not in stored:
                raise SecretError(f"no secret is named {name}. `plugsup secret list` names them")
            value = stored.pop(name)
            self._write(stored)
            if value is None:
                self._forget(name)

    def _from_keyring(self, name: str) -> str:
        trouble = f"the secret {name} is in the keyring, which does not give it"
        remedy = f"Unlock the keyring, or run `plugsup secret set {name} --file`"
        with _explaining(f"{trouble}. {remedy}"):
            keyring = _system_keyring()
            if keyring and (value := keyring.get_password(self._service, name)):
                return value
        raise SecretError(f"{trouble}. {remedy}")

    def _forget(self, name: str) -> None:
        left = f"that is done, but an old value of {name} may remain in the keyring"
        with _explaining(left):
            if not (keyring := _system_keyring()):
                raise SecretError(f"{left}, which is out of reach")
            if keyring.get_password(self._service, name) is not None:
                keyring.delete_password(self._service, name)

    def _read(self) -> dict[str, str | None]:
        if not os.path.lexists(self._path):
            return {}
        with _explaining(f"{self._path} cannot be read"):
            if os.stat(self._path).st_mode & 0o077:
                raise SecretError(f"{self._path} is open to other users. Run chmod 600 on it")
            content = Path(self._path).read_bytes()
            if (version := msgspec.json.decode(content, type=_SecretsVersion).version) != FORMAT:
                raise SecretError(f"{self._path} has format {version}, from a newer plugsup")
            return msgspec.json.decode(content, type=_SecretsFile).secrets

    def _write(self, secrets: dict[str, str | None]) -> None:
        with _explaining(f"{self._path} cannot be written"):
            write_atomically(self._path, msgspec.json.encode(_SecretsFile(FORMAT, secrets)))


def decode_secret_file(name: str, content: bytes) -> str:
    """`echo` and editors end a file with a line break, which is no part of the secret."""
    return decode_secret(name, content.removesuffix(b"\n").removesuffix(b"\r"))


def decode_secret(name: str, content: bytes) -> str:
    if len(content) > MAX_SECRET_BYTES:
        raise SecretError(f"the secret {name} is longer than {MAX_SECRET_BYTES} bytes")
    try:
        value = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SecretError(f"the secret {name} is not UTF-8") from None
    if not value.strip() or "\0" in value:
        raise SecretError(f"the secret {name} is empty, or holds a NUL")
    return value


def _system_keyring() -> "KeyringBackend | None":
    """The desktop's Secret Service. Named outright, because other backends run foreign code."""
    from keyring.backends.SecretService import Keyring

    return Keyring() if Keyring.viable else None  # type: ignore[no-untyped-call]


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    """D-Bus and the keyring's libraries raise many kinds, which have no common base."""
    try:
        yield
    except SecretError:
        raise
    except Exception as fault:
        raise SecretError(f"{what} ({getattr(fault, 'strerror', None) or fault})") from None
