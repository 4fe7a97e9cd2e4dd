"""Add and remove entries in the text of a TOML array of strings, keeping its comments and layout.

tomlkit can't be used for this: it drops the comment beside an entry that it removes, and breaks an
array that ends in a comment.
"""

import re

# A string of any of the four kinds, a comment, or a comma.
_TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}|"(?:\\.|[^"\\])*"|'{3}.*?'{3,5}|'[^']*'|#[^\n]*|,''', re.S
)


def append_entry(array: str, literal: str) -> str:
    """Add a quoted string at the end: on a line of its own, if the closing bracket has one."""
    tokens = _tokens(array)
    if tokens and tokens[-1][0] != ",":
        array = f"{array[: tokens[-1].end()]},{array[tokens[-1].end() :]}"
    body, _, last_line = array.rpartition("\n")
    if not body or last_line.strip() != "]":
        space = " " if tokens else ""
        return f"{array[:-1].rstrip()}{space}{literal}]"
    indents = re.findall(r"\n([ \t]*)\S", body) or ["    "]
    return f"{body}\n{indents[-1]}{literal},\n{last_line}"


def remove_entry(array: str, position: int) -> str:
    """Remove the entry at `position` with its comma, and its line if that is left blank."""
    tokens = _tokens(array)
    # Entries and commas alternate. The last entry may have no comma after it.
    entry, *comma = tokens[2 * position : 2 * position + 2]
    if not comma and position and "\n" not in array[tokens[-2].start() : entry.start()]:
        return array[: tokens[-2].start()] + array[entry.end() :]
    for token in (*comma, entry):
        before, after = array[: token.start()], array[token.end() :].lstrip(" \t")
        array = before + after
    if after.startswith("\n"):
        return before.rstrip(" \t").removesuffix("\n") + after
    return array


def _tokens(array: str) -> list[re.Match[str]]:
    """The entries and the commas, without the comments."""
    return [token for token in _TOKEN.finditer(array) if not token[0].startswith("#")]
