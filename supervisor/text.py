"""Guards for untrusted text: make it safe to print, and measure JSON before parsing it."""

from array import array
from itertools import accumulate

import msgspec

# An opening bracket becomes the signed byte +1, a closing one -1; quotes stay; the rest goes.
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_IRRELEVANT_BYTES = bytes(set(range(256)) - set(b'[{]}"'))


def printable(text: str, limit: int = 2000) -> str:
    """Return `text` as one line that cannot act on the terminal or the log that shows it.

    The text is cut after `limit` characters, and then control characters are spelled as escapes.
    """
    shown = text[:limit]
    if not shown.isprintable():
        shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown)
    return shown + "..." if len(text) > limit else shown


def has_more_values(text: bytes, limit: int) -> bool:
    """Estimate whether a JSON text holds more than `limit` values, without parsing it.

    A value takes far more memory as a Python object than as text, so a limit on bytes is not
    enough. Strings are only skipped if a first count, which includes them, is over the limit.
    """
    if count_values(text) <= limit:
        return False
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A member has at most two strings, and so four quotes.
    return text.count(b'"') > 4 * limit or count_values(b"".join(text.split(b'"')[::2])) > limit


def count_values(text: bytes) -> int:
    """Roughly how many values a JSON text holds. Brackets count, since `[[[]]]` has no comma."""
    return text.count(b",") + text.count(b"[") + text.count(b"{")


class NestingMeter:
    """Measures how deeply one JSON text nests, without parsing it.

    The text is fed in pieces, which may be cut anywhere. Every step is a bulk operation on bytes,
    so a piece costs time in proportion to its length, whatever it holds: drop the escapes, keep
    only quotes and brackets, drop what lies between quotes, and sum the brackets as +1 and -1.
    """

    def __init__(self) -> None:
        self.deepest = 0
        self._depth = 0
        self._in_string = False
        self._ends_in_backslash = False

    def feed(self, piece: bytes) -> int:
        """Take the next piece, and return the greatest depth so far."""
        if self._ends_in_backslash:
            piece = b"\\" + piece
        if self._in_string and _is_only_string_content(piece):
            self._ends_in_backslash = False
            return self.deepest
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"")
            self._ends_in_backslash = piece.endswith(b"\\")
            piece = piece.replace(b'\\"', b"")
        if self._in_string and b'"' not in piece:
            return self.deepest
        parts = piece.translate(_DEPTH_CHANGES, _IRRELEVANT_BYTES).split(b'"')
        changes = array("b", b"".join(parts[1::2] if self._in_string else parts[::2]))
        if len(parts) % 2 == 0:  # An odd number of quotes.
            self._in_string = not self._in_string
        self.deepest = max(self.deepest, max(accumulate(changes, initial=self._depth)))
        self._depth += sum(changes)
        return self.deepest


def _is_only_string_content(piece: bytes) -> bool:
    """Whether the piece could stand between the quotes of one JSON string.

    Most pieces of a large result can, and this test is several times quicker than dropping escapes.
    """
    try:
        msgspec.json.decode(b'"%b"' % piece, type=msgspec.Raw)
    except ValueError:
        return False
    return True
