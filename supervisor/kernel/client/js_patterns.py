"""Whether JavaScript accepts a regular expression in its Unicode mode, as Ajv needs. Pure.

That mode is stricter than Python's or Go's syntax: it has no `\\Z`, `(?P<name>` or `(?i)`, and
escapes nothing that needs no escape. Rare forms, such as named groups, are refused to be safe.
"""

import re

MAX_PATTERN_LENGTH = 2000

_ESCAPE = r"\\(?:[$^\\.*+?()\[\]{}|/nrtfv]|x[0-9A-Fa-f]{2}|u[0-9A-Ca-cEeFf][0-9A-Fa-f]{3})"
_CLASS_ESCAPE = r"\\[dDsSwW]|\\[pP]\{[LMNPSZ]\}"
_CLASS_CHARACTER = rf"{_ESCAPE}|\\-|[^\\\]]"
_CLASS_MEMBER = re.compile(
    rf"(?P<first>{_CLASS_CHARACTER})-(?P<last>{_CLASS_CHARACTER})"
    rf"|(?:{_CLASS_ESCAPE}|{_CLASS_CHARACTER})(?!-.)",
    re.DOTALL,
)
_TOKEN = re.compile(
    rf"(?P<atom>{_ESCAPE}|{_CLASS_ESCAPE}|[^$^\\*+?()\[\]{{}}|])"
    r"|\[\^?+(?P<set>(?:\\.|[^\\\]])*+)\]"
    r"|(?P<repeat>[*+?]|\{(?P<least>[0-9]{1,9})(?:,(?P<most>[0-9]{0,9}))?\})\??"
    r"|(?P<lookaround>\(\?<?[=!])|(?P<group>\((?:\?:)?)|(?P<end>\))|[$^|]|\\[bB]",
    re.DOTALL,
)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v"}


def is_js_pattern(pattern: str) -> bool:
    """Whether the pattern is certain to compile."""
    open_groups: list[bool] = []  # Whether each may be repeated.
    position, may_repeat = 0, False
    while position < min(len(pattern), MAX_PATTERN_LENGTH):
        if not (token := _TOKEN.match(pattern, position)):
            return False
        if token["repeat"] and not may_repeat:
            return False
        if token["most"] and int(token["most"]) < int(token["least"]):
            return False
        if (token["end"] and not open_groups) or not _is_set(token["set"] or ""):
            return False
        if token["group"] or token["lookaround"]:
            open_groups.append(bool(token["group"]))
        may_repeat = open_groups.pop() if token["end"] else token.lastgroup in ("atom", "set")
        position = token.end()
    return position == len(pattern) and not open_groups


def _is_set(members: str) -> bool:
    """Whether what stands between square brackets is valid, and each range runs upwards."""
    position = 0
    while position < len(members):
        if not (member := _CLASS_MEMBER.match(members, position)):
            return False
        if member["first"] and _code_of(member["first"]) > _code_of(member["last"]):
            return False
        position = member.end()
    return True


def _code_of(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    return ord(_CONTROLS.get(character[1:], character[-1]))
