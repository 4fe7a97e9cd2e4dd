"""Tell a changed definition from one that only varies between a server's starts. Pure.

Three things vary, and none may give a server a way to tell the model something new:

- Order. A server that prints a set lists the same items in another order each time. Such a list
  is put back in the trusted order, so the model never sees the new one.
- Dates and times in ISO form, as in "today is 2026-03-01". They may always vary.
- Other numbers and ids, such as a port. They may vary only at places that the user has named, and
  an id keeps its length, since a model can read a sentence in hexadecimal.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from supervisor.durable import name_digest

# A longer text must not change at all: matching a pattern holds up every other thread.
MAX_VARYING_TEXT = 20_000

_ITEM = r"""'[^'\n]{0,200}'|"[^"\n]{0,200}"|`[^`\n]{0,200}`|\w++(?:[-./]\w++)*+"""
_ITEMS = re.compile(_ITEM)
_SEPARATED_ITEMS = re.compile(rf"(?:{_ITEM})(?:(?:, ?| ?\| ?)(?:{_ITEM}))*+")
_BULLETED_LINES = re.compile(r"^ *+[-*] .*+(?:\n *+[-*] .*+)++", re.MULTILINE)
# What follows a colon or a bracket, up to the end of its clause.
_ENUMERATION = re.compile(r"(?:(?<=: )|(?<=[(\[{]))[^\n.:;()\[\]{}]++")
# JSON Schema gives these arrays' order a meaning.
_ORDERED_KEYS = ("prefixItems", "items", "const")

_TIME = r"[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?(?:Z|[-+]\d\d:?\d\d)?"
# Not as a part of a host's name, a path or an address.
_DATE = re.compile(rf"(?<![\w./@-])20\d\d-[01]\d-[0-3]\d(?:{_TIME})?(?![\w/@-]|\.\w)", re.A)
_NUMBER = re.compile(
    r"(\b[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}\b|\b[\da-f]{6,64}\b|\d{1,20})", re.A
)


def in_trusted_order(trusted: Any, offered: Any, key: str = "") -> Any:
    """`offered`, with each array or text that is a shuffle of the trusted one replaced by that."""
    if isinstance(trusted, dict) and isinstance(offered, dict):
        ordered = {}  # A comprehension would double the depth of the recursion.
        for name in filter(offered.__contains__, trusted | offered):
            ordered[name] = in_trusted_order(trusted.get(name), offered[name], name)
        return ordered
    if isinstance(trusted, list) and isinstance(offered, list) and len(trusted) == len(offered):
        if key not in _ORDERED_KEYS and _sorted_array(trusted) == _sorted_array(offered):
            return trusted
        return list(map(in_trusted_order, trusted, offered))
    if _are_short_texts(trusted, offered) and trusted != offered:
        return trusted if _is_shuffle(trusted, offered) else offered
    return offered


def changed_numbers(trusted: Any, offered: Any) -> set[str] | None:
    """The places at which a number or an id differs. None if anything else does, but for dates."""
    places = set()
    for place in _differences(trusted, offered, ""):
        if place is None:
            return None
        places.add(place)
    return places


def _differences(trusted: Any, offered: Any, path: str) -> Iterator[str | None]:
    """Each path is a digest, or one long key would be copied for every value under it."""
    if trusted == offered:
        return
    if isinstance(trusted, dict) and isinstance(offered, dict) and trusted.keys() == offered.keys():
        for name in trusted:
            yield from _differences(trusted[name], offered[name], name_digest(f"{path}/{name!a}"))
    elif isinstance(trusted, list) and isinstance(offered, list) and len(trusted) == len(offered):
        for index, (old, new) in enumerate(zip(trusted, offered, strict=True)):
            yield from _differences(old, new, name_digest(f"{path}/{index}"))
    elif _are_short_texts(trusted, offered):
        yield from _text_differences(trusted, offered, path)
    elif {type(trusted), type(offered)} <= {int, float}:
        yield path if abs(offered) < 10**20 else None
    else:
        yield None


def _text_differences(trusted: str, offered: str, path: str) -> Iterator[str | None]:
    """Split at its numbers, a text has words at the even places and numbers at the odd ones."""
    old, new = (_NUMBER.split(_DATE.sub("2000-01-01", text)) for text in (trusted, offered))
    if old[::2] != new[::2]:
        yield None
        return
    for index, (was, now) in enumerate(zip(old, new, strict=True)):
        if was != now:
            is_alike = len(was) == len(now) or (now.isdigit() and len(now) <= 20)
            yield f"{path}#{index}" if is_alike else None


def _are_short_texts(*values: object) -> bool:
    return all(isinstance(value, str) and len(value) <= MAX_VARYING_TEXT for value in values)


def _sorted_array(items: list[Any]) -> list[bytes]:
    return sorted(msgspec.json.encode(item, order="sorted") for item in items)


def _is_shuffle(trusted: str, offered: str) -> bool:
    """Whether two texts differ only in the order of the items of their lists."""
    if len(trusted) != len(offered):
        return False
    return any(sort(trusted) == sort(offered) for sort in (_sort_words, _sort_phrases))


def _sort_words(text: str) -> str:
    """Sort each run of words or quoted texts that commas or bars separate."""
    return _SEPARATED_ITEMS.sub(lambda run: ",".join(sorted(_ITEMS.findall(run[0]))), text)


def _sort_phrases(text: str) -> str:
    """Sort the lists whose ends are marked, so that an item may have several words."""
    text = _ENUMERATION.sub(lambda items: ", ".join(sorted(items[0].split(", "))), text)
    return _BULLETED_LINES.sub(lambda lines: "\n".join(sorted(lines[0].split("\n"))), text)
