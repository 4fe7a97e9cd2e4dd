"""The bearer tokens of the HTTP front. Only their hashes are kept.

`tokens.json` in the state folder is {"version": 1, "tokens": [{name, sha256, workspace, created}]}.
"""

import hashlib
import hmac
import os
import re
import secrets
import time

import msgspec
from msgspec import Struct

from supervisor.durable import locked, write_atomically

FORMAT = 1
TOKEN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
# What a header can carry, and too long to guess: a quick hash is then as good as a slow one.
VALUE = re.compile(r"[A-Za-z0-9._~+/-]{32,512}=*")


class TokenError(ValueError):
    """The message names the cause, and never a token's value."""


class Token(Struct, frozen=True):
    name: str
    sha256: str
    workspace: str | None
    created: str


class _TokensVersion(Struct):
    version: int


class _TokensFile(_TokensVersion):
    tokens: list[Token] = []


def generate_token() -> str:
    return f"plugsup_{secrets.token_urlsafe(32)}"


class TokenStore:
    def __init__(self, state: str) -> None:
        self._state = state
        self._path = os.path.join(state, "tokens.json")

    def all(self) -> list[Token]:
        """Read afresh each time, so that a running daemon follows every change."""
        try:
            with open(self._path, "rb") as file:
                mode, content = os.fstat(file.fileno()).st_mode, file.read()
            version = msgspec.json.decode(content, type=_TokensVersion).version
            found = msgspec.json.decode(content, type=_TokensFile) if version == FORMAT else None
        except FileNotFoundError:
            return []
        except OSError as fault:
            raise TokenError(f"{self._path} cannot be read: {fault.strerror}") from None
        except (ValueError, RecursionError) as fault:
            remedy = "Delete it, and create the tokens again"
            raise TokenError(f"{self._path} is damaged ({fault}). {remedy}") from None
        if mode & 0o077:
            raise TokenError(f"{self._path} is open to other users. Run chmod 600 on it")
        if found is None:
            raise TokenError(f"{self._path} has format {version}, from a newer plugsup")
        return found.tokens

    def find(self, value: str) -> Token | None:
        wanted = _hash(value).encode()
        found = [each for each in self.all() if hmac.compare_digest(each.sha256.encode(), wanted)]
        return found[0] if found else None

    def add(self, name: str, value: str, workspace: str | None = None) -> Token:
        if not VALUE.fullmatch(value):
            raise TokenError("a token is 32 to 512 letters, digits and ._~+/-")
        created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        with locked(self._state, "tokens.lock"):
            tokens = self.all()
            if any(each.name == name for each in tokens):
                raise TokenError(f"the token {name} exists. Run `plugsup token remove {name}`")
            if twin := self.find(value):
                raise TokenError(f"the token {twin.name} has this value already")
            token = Token(name, _hash(value), workspace, created)
            self._write([*tokens, token])
        return token

    def remove(self, name: str) -> None:
        with locked(self._state, "tokens.lock"):
            tokens = self.all()
            if all(each.name != name for each in tokens):
                raise TokenError(f"no token is named {name}. `plugsup token list` names them")
            self._write([each for each in tokens if each.name != name])

    def _write(self, tokens: list[Token]) -> None:
        try:
            write_atomically(self._path, msgspec.json.encode(_TokensFile(FORMAT, tokens)))
        except OSError as fault:
            raise TokenError(f"{self._path} cannot be written: {fault.strerror}") from None


def _hash(value: str) -> str:
    return hashlib.sha256(value.encode()).hexdigest()
