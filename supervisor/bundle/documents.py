"""Decode a plugin's files as UTF-8 text, and as JSON that is safe to hold and to walk."""

import json
import math
from typing import Any

from msgspec import Struct

from supervisor.text import NestingMeter

_MAX_INTEGER_DIGITS = 400


class MalformedFile(Struct, frozen=True):
    """Why a file's content is unusable. `reason` continues a sentence that starts with its name."""

    reason: str


def decode(data: bytes) -> str | MalformedFile:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        return MalformedFile(f"is not UTF-8 (line {line}); save it as UTF-8")


def parse_json(data: bytes, nesting: int) -> Any:
    """Return the JSON value, or a `MalformedFile`, as for one deeper than `nesting` levels."""
    text = decode(data)
    if isinstance(text, MalformedFile):
        return text
    too_deep = MalformedFile(f"nests too deeply (the limit is {nesting} levels); flatten it")
    if NestingMeter().feed(data) > nesting:
        return too_deep
    try:
        return json.loads(text, parse_int=_integer, parse_float=_finite, parse_constant=_finite)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        return MalformedFile(f"is not valid JSON ({error.msg}: {place}); correct the syntax there")
    except ValueError:
        reason = "holds NaN, Infinity or a number too large to use; write it as a string"
        return MalformedFile(reason)
    except RecursionError:
        return too_deep


def is_encodable(text: str) -> bool:
    """Whether the text has no lone surrogate, as a JSON escape or a non-UTF-8 file name leaves."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _integer(digits: str) -> int:
    """Refuse a long integer: converting one takes quadratic time, and Python's cap can be off."""
    if len(digits) > _MAX_INTEGER_DIGITS:
        raise ValueError
    return int(digits)


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError
    return number
