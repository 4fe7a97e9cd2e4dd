"""Take secrets' values out of what a child says. Pure.

This guards against accidents, such as a token in an error message. A plugin that means to give
away its own secret can always encode it.
"""

import json
from collections.abc import Mapping
from typing import Any, AnyStr
from urllib.parse import quote, quote_plus

import msgspec
from msgspec import Raw

from supervisor.text import has_more_values

# Masking takes a message apart, which costs time and memory for each value and each find.
MAX_VALUES = 50_000
MAX_FINDS = 50_000
# A shorter secret, such as "postgres", may also be an ordinary word in a tool's name or schema.
UNMISTAKABLE = 12
SHORTEST_LINE = 8
# Tokens are renewed for ever, and old ones are worthless.
MAX_ADDED = 9

_PROSE = frozenset({"description", "title", "default", "examples"})
# A secret that occurs in one of these words must not cost a result its shape.
_PROTOCOL = frozenset(
    {
        *("content", "structuredContent", "isError", "resultType", "complete", "_meta", "type"),
        *("text", "image", "audio", "resource", "resource_link", "data", "blob", "mimeType"),
        *("uri", "name", "annotations"),
    }
)
_AS_PHP_AND_GO = {ord("/"): "\\/"}, {ord(c): f"\\u{ord(c):04x}" for c in "<>&"}
# What Python and JavaScript leave as it is in a URL.
_UNQUOTED = "", "/", "*", "!'()*"
_BLANKED = bytes.maketrans(b'"\t\r\n', b"    ")
# Floats stay as they were written.
_DECODER = msgspec.json.Decoder(float_hook=Raw)


class Mask:
    """False when there is nothing to mask."""

    def __init__(self, secrets: Mapping[str, str], *more: tuple[str, str]) -> None:
        self._given = [*secrets.items(), *more]
        self._added: list[tuple[str, str]] = []
        self._spell()

    def add(self, name: str, value: str) -> None:
        """Mask one more from now on. Only the latest few that were added are kept."""
        self._added = [each for each in self._added if each != (name, value)][1 - MAX_ADDED :]
        self._added.append((name, value))
        self._spell()

    def _spell(self) -> None:
        labels = {
            spelling: f"[secret {name}]"
            for name, value in (*self._added, *self._given)
            for spelling in _spellings(value)
        }
        self._all = dict(sorted(labels.items(), key=lambda item: -len(item[0])))
        self._long = {key: label for key, label in self._all.items() if len(key) >= UNMISTAKABLE}
        self._encoded = {key.encode(): label.encode() for key, label in self._all.items()}
        self._longest = max(map(len, self._encoded), default=1)

    def __bool__(self) -> bool:
        return bool(self._all)

    def text(self, text: str) -> str:
        if self._finds(text) > MAX_FINDS:
            return "[too many secrets to mask]"
        return _replace(text, self._all)

    def host(self, name: str) -> str:
        """A host's name has lost its case."""
        return _replace(name, {key.lower(): label for key, label in self._all.items()})

    def stream(self, data: bytes) -> tuple[bytes, bytes]:
        """What can be shown, and an end that may be the beginning of a secret."""
        data = _replace(data, self._encoded)
        cut = max(data.rfind(b"\n") + 1, len(data) - self._longest + 1)
        return data[:cut], data[cut:]

    def json(self, raw: Raw) -> Raw | None:
        """The same bytes unless a secret is in them. None if they can't be masked."""
        try:
            if not (finds := self._finds(_unescaped(text := bytes(raw)))):
                return raw
            if finds > MAX_FINDS or has_more_values(text, MAX_VALUES):
                return None
            return Raw(msgspec.json.encode(self._walk(_DECODER.decode(raw), prose=True)))
        except (ValueError, RecursionError):
            return None

    def definition(self, tool: Raw) -> Raw | None:
        """Like `json`, but a short secret is masked only in the prose of a tool's definition."""
        masked = self.json(tool)
        if masked is None or masked is tool:
            return masked
        return Raw(msgspec.json.encode(self._walk(_DECODER.decode(tool), prose=False)))

    def _finds(self, text: str) -> int:
        return sum(map(text.count, self._all))

    def _walk(self, value: Any, prose: bool) -> Any:
        if isinstance(value, dict):
            return {
                self._walk(key, prose): self._walk(member, prose or key in _PROSE)
                for key, member in value.items()
            }
        if isinstance(value, list):
            return [self._walk(member, prose) for member in value]
        if value is None or isinstance(value, bool):
            return value
        text = bytes(value).decode() if isinstance(value, Raw) else str(value)
        masked = text if text in _PROTOCOL else _replace(text, self._all if prose else self._long)
        return value if masked == text else masked


def _spellings(value: str) -> set[str]:
    """As it is, inside JSON or a URL, and line by line, which is how a log shows a key file."""
    lines = {line.strip() for line in value.splitlines() if len(line.strip()) >= SHORTEST_LINE}
    in_json = {json.dumps(value, ensure_ascii=escaping)[1:-1] for escaping in (True, False)}
    in_json |= {each.translate(table) for each in in_json for table in _AS_PHP_AND_GO}
    in_url = {encode(value, safe) for encode in (quote, quote_plus) for safe in _UNQUOTED}
    return {value, repr(value)[1:-1], *lines, *in_json, *in_url}


def _replace(text: AnyStr, labels: Mapping[AnyStr, AnyStr]) -> AnyStr:
    for spelling, label in labels.items():
        text = text.replace(spelling, label)
    return text


def _unescaped(text: bytes) -> str:
    """A whole JSON text, read as if it were one string: every step is a bulk operation."""
    text = text.replace(b"\\\\", b"\0").replace(b'\\"', b"\1").translate(_BLANKED)
    text = text.replace(b"\1", b'\\"').replace(b"\0", b"\\\\")
    return msgspec.json.decode(b'"%s"' % text, type=str)
