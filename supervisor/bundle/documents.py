"""Decode a plugin's files as UTF-8 text, and as JSON that is safe to hold and to walk."""

import json
import math
import re
from typing import Any

from supervisor.bundle.containment import BadFile
from supervisor.text import NestingMeter

SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_INTEGER_DIGITS = 400


def decode(data: bytes) -> str | BadFile:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        return BadFile(f"is not UTF-8 (line {line}); save it as UTF-8")


def parse_json(data: bytes | BadFile, nesting: int) -> Any:
    """Parse the result of a read to a JSON value at most `nesting` deep, or return a `BadFile`."""
    if isinstance(data, BadFile):
        return data
    if isinstance(text := decode(data), BadFile):
        return text
    too_deep = BadFile(f"nests too deeply (the limit is {nesting} levels); flatten it")
    if NestingMeter().feed(data) > nesting:
        return too_deep
    try:
        return json.loads(text, parse_int=_integer, parse_float=_finite, parse_constant=_finite)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        return BadFile(f"is not valid JSON ({error.msg}: {place}); correct the syntax there")
    except ValueError:
        return BadFile("holds NaN, Infinity or a number too large to use; write it as a string")
    except RecursionError:
        return too_deep


def is_encodable(text: str) -> bool:
    """Whether the text has no lone surrogate, as a JSON escape or a non-UTF-8 file name leaves."""
    return text.isascii() or not SURROGATE.search(text)


def _integer(digits: str) -> int:
    """Refuse a long integer: converting one takes quadratic time, and Python's cap can be off."""
    if len(digits) > _MAX_INTEGER_DIGITS:
        raise ValueError
    return int(digits)


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError
    return number
