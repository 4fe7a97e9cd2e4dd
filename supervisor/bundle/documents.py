"""Bytes to text, and text to JSON values that are safe to hold and walk."""

import json
import math
from typing import Any

from msgspec import Struct

from supervisor.text import NestingMeter

# Converting an integer is quadratic in its digits, and the interpreter's own cap can be lifted.
_INTEGER_DIGITS = 400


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
    """Return the JSON value, or `MalformedFile`."""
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
        return MalformedFile(
            "holds NaN, Infinity or a number too large to use; write it as a string"
        )
    except RecursionError:
        return too_deep


def is_encodable(text: str) -> bool:
    """False for a lone surrogate, as left by a JSON escape or a file name that isn't UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _integer(digits: str) -> int:
    if len(digits) > _INTEGER_DIGITS:
        raise ValueError
    return int(digits)


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError
    return number
