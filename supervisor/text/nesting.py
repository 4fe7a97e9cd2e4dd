"""Measure how deeply JSON nests without parsing it."""

from array import array
from itertools import accumulate

import msgspec

# An opening bracket becomes the signed byte +1, a closing one -1; quotes stay; the rest goes.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_IRRELEVANT = bytes(set(range(256)) - set(b'[{]}"'))


class NestingMeter:
    """The greatest depth of one JSON text, fed in pieces that may be cut anywhere.

    Every step is a bulk operation on bytes, so a piece costs time in proportion to its length
    whatever it holds.
    """

    def __init__(self) -> None:
        self.deepest = 0
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def feed(self, piece: bytes) -> int:
        """Take the next piece, and return the greatest depth so far."""
        if self._escaped:
            piece = b"\\" + piece
        if self._in_string and _lies_within_a_string(piece):
            self._escaped = False
            return self.deepest
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"")
            self._escaped = piece.endswith(b"\\")
            piece = piece.replace(b'\\"', b"")
        if self._in_string and b'"' not in piece:
            return self.deepest
        parts = piece.translate(_STEPS, _IRRELEVANT).split(b'"')
        steps = array("b", b"".join(parts[self._in_string :: 2]))
        self._in_string ^= len(parts) % 2 == 0
        self.deepest = max(self.deepest, max(accumulate(steps, initial=self._depth)))
        self._depth += sum(steps)
        return self.deepest


def _lies_within_a_string(piece: bytes) -> bool:
    """As most of a large result does. This is several times quicker than removing escapes."""
    try:
        msgspec.json.decode(b'"%b"' % piece, type=msgspec.Raw)
    except ValueError:
        return False
    return True
