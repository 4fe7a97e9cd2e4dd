"""Read and write the syntax of git's config files, as git-config(1) describes it.

configparser does not know git's quotes, subsections or repeated keys, and a server that is built
on a git library needs no git program on the host.
"""

import re
from collections.abc import Iterator

from msgspec import Struct

_QUOTED = r'"(?:[^"\\\n]|\\.)*+"'
_STATEMENT = re.compile(
    rf"""\s*+(?:
        [#;][^\n]*
      | \[ (?P<section>[A-Za-z0-9.-]+) (?:[ \t]+ (?P<subsection>{_QUOTED}))? \]
      | (?P<name>[A-Za-z][A-Za-z0-9-]*) [ \t]*
        (?:= (?P<value>(?:{_QUOTED} | \\. | [^"\\#;\n])*+))?
    )""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_VALUE_PART = re.compile(r"\\.|.", re.DOTALL)
_ESCAPES = {"\n": "", "n": "\n", "t": "\t", "b": "\b"}


class GitSetting(Struct, frozen=True):
    """One line of a config. `key` is "section.name" in lower case, without the `subsection`."""

    key: str
    value: str
    subsection: str | None = None

    def __str__(self) -> str:
        """The setting as lines of a config file."""
        section, _, name = self.key.rpartition(".")
        # GitPython minds the case of these.
        header = {"includeif": "includeIf"}.get(section, section)
        if self.subsection is not None:
            header += f" {_quote(self.subsection)}"
        # Older GitPython keeps quotes as part of the value, so there are none without need.
        needs_quotes = re.search(r'["\\#;\n\t]|^ | $', self.value)
        return f"[{header}]\n\t{name} = {_quote(self.value) if needs_quotes else self.value}\n"


def parse_config(text: str) -> Iterator[GitSetting]:
    """The settings in a file's text, up to its first error."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    section, subsection, position = "", None, 0
    while match := _STATEMENT.match(text, position):
        position = match.end()
        if match["section"]:
            section, subsection = match["section"].lower(), None
            if match["subsection"]:
                subsection = re.sub(r"\\(.)", r"\1", match["subsection"][1:-1])
        elif match["name"]:
            value = "true" if match["value"] is None else _unquote(match["value"])
            yield GitSetting(f"{section}.{match['name'].lower()}", value, subsection)


def _unquote(written: str) -> str:
    parts: list[str] = []
    spaces, is_quoted = "", False
    for part in _VALUE_PART.findall(written):
        if part in " \t\r" and not is_quoted:
            spaces += " " if parts else ""
            continue
        parts += spaces
        spaces = ""
        if part == '"':
            is_quoted = not is_quoted
        else:
            parts += _ESCAPES.get(part[1], part[1]) if part.startswith("\\") else part
    return "".join(parts)


def _quote(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"'
