"""JSON with comments and trailing commas, and edits that keep every other character. Pure.

What JSON lacks is blanked out in place, so the standard parser's offsets hold in the original.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

# Both match even when they are never closed, which keeps the search linear.
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
# What stays is matched in long runs: a match for each string would take many times the file's size.
_COMMENT = re.compile(rf"(?:{_STRING}|[^\"/]+){{1,999}}|(//[^\r\n]*|/\*.*?(?:\*/|\Z))", re.S)
_LAST_COMMA = re.compile(rf"(?:{_STRING}|[^\",]+|,(?!\s*+[}}\]])){{1,999}}|(,)", re.S)
_GAP = re.compile(r"[\s:]*")
_REST_OF_LINE = re.compile(r"[ \t]*,?[ \t]*\r?\n")


class _MemberSpan(NamedTuple):
    key: str
    start: int
    value: int
    end: int
    comma: int | None


def loads(text: str) -> Any:
    """Raises ValueError, which names a place and quotes nothing."""
    plain = _blank(_LAST_COMMA, _blank(_COMMENT, text))
    return json.loads(plain) if plain.strip() else {}


def replace(text: str, path: Sequence[str], gone: Collection[str], new: Mapping[str, Any]) -> str:
    """In the object at `path`, take out the members that are `gone`, and put the `new` first."""
    bare = _blank(_COMMENT, text)
    plain = _blank(_LAST_COMMA, bare)
    opening = _skip(plain, 0)
    for key in path:
        opening = {each.key: each.value for each in _members(bare, plain, opening)}[key]
    members = list(_members(bare, plain, opening))
    kept = [each for each in members if each.key not in gone]
    margin = text[text.rfind("\n", 0, members[0].start) + 1 : members[0].start]
    lead = ("\r\n" if "\r\n" in text else "\n") + margin if not margin.strip() else " "
    cut: set[int | None] = set()
    for each in members:
        if each.key in gone:
            cut |= {*_lines(text, each), each.comma}
    if kept and members[-1].comma is None:
        cut.add(kept[-1].comma)
    added = [f"{lead}{_dump(key)}: {_dump(value)}" for key, value in new.items()]
    last = (members[-1].comma or members[-1].end) + 1
    tail = _REST_OF_LINE.match(text, last - 1)
    last = max(last, tail.end() if tail else 0)
    body = "".join(text[at] for at in range(opening + 1, last) if at not in cut)
    return text[: opening + 1] + ",".join(added + [""] * bool(kept)) + body + text[last:]


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _blank(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda found: re.sub(".", " ", found[1]) if found[1] else found[0], text)


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _members(bare: str, plain: str, opening: int) -> Iterator[_MemberSpan]:
    decode, start = json.JSONDecoder().raw_decode, _skip(plain, opening + 1)
    while plain[start] != "}":
        key, end = decode(plain, start)
        end = decode(plain, value := _skip(plain, end))[1]
        after = _skip(bare, end)
        comma = after if bare[after] == "," else None
        yield _MemberSpan(key, start, value, end, comma)
        start = after if comma is None else _skip(plain, comma + 1)


def _lines(text: str, member: _MemberSpan) -> range:
    """The member, and its lines too if nothing else is on them."""
    line = text.rfind("\n", 0, member.start) + 1
    rest = _REST_OF_LINE.match(text, member.end)
    if rest and not text[line : member.start].strip():
        return range(line, rest.end())
    return range(member.start, member.end)
