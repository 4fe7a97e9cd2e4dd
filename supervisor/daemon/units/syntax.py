"""Quote values for a unit file by systemd.syntax(7), so that systemd expands nothing in them."""

import os
import re
from collections.abc import Sequence

_PLAIN = re.compile(r"[\w/.,:=+-]+", re.ASCII)
# systemd refuses these in a program's path, however they are quoted.
_UNRUNNABLE = re.compile(r"""[\x00-\x1f\x7f"'\\]""")


class ServiceError(Exception):
    """The units cannot be written or removed. The message names the cause and the remedy."""


def quote(word: str) -> str:
    return word if _PLAIN.fullmatch(word) else '"' + "".join(map(_escape, word)) + '"'


def _escape(character: str) -> str:
    if not character.isprintable():
        return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
    return {"%": "%%", '"': '\\"', "\\": "\\\\"}.get(character, character)


def command(words: Sequence[str]) -> str:
    """A command line for ExecStart= and its like. The leading colon stops the expansion of `$`."""
    if _UNRUNNABLE.search(words[0]):
        words = ["/bin/sh", "-c", 'exec "$0" "$@"', *words]
    return ":" + " ".join(map(quote, words))


def assignment(name: str, value: str) -> str:
    """A variable for Environment=."""
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ServiceError(f"{name} is not UTF-8, which systemd requires. Change it") from None
    return quote(f"{name}={value}")
