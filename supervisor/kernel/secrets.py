"""`{{cred:NAME}}`, and the secrets that one process of a child was started with. Pure."""

import re
from collections.abc import Mapping

import msgspec
from msgspec import Raw

from supervisor.kernel.masking import Mask

NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
MAX_PLACEHOLDERS = 100
# A placeholder, or a near miss of one.
MEANT_AS_PLACEHOLDER = re.compile(r"\{\s*cred\s*:", re.I)

_IN_TEXT = re.compile(rf"\{{\{{cred:({NAME.pattern})\}}\}}")
# In JSON these bytes can stand only inside a string, and never inside an escape.
_IN_JSON = re.compile(_IN_TEXT.pattern.encode())


def named_in_text(text: str) -> list[str]:
    return _IN_TEXT.findall(text)


def named_in_arguments(arguments: Raw) -> list[str]:
    """One for each placeholder, up to one past the limit."""
    names: list[str] = []
    found = _IN_JSON.search(arguments)
    while found and len(names) <= MAX_PLACEHOLDERS:
        names.append(found[1].decode())
        found = _IN_JSON.search(arguments, found.end())
    return names


class Secrets:
    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values
        self.mask = Mask(values)

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def fill_text(self, text: str) -> str:
        return _IN_TEXT.sub(lambda found: self[found[1]], text)

    def fill_arguments(self, arguments: Raw) -> Raw:
        """Dispatch has made sure that every name is granted."""
        return Raw(
            _IN_JSON.sub(
                lambda found: msgspec.json.encode(self[found[1].decode()])[1:-1], arguments
            )
        )


class Vault:
    """Every secret that has been put to use, so that no extension is told one."""

    def __init__(self) -> None:
        # A name has several values while an old process outlives a change of it.
        self._known: dict[tuple[str, str], None] = {}
        self.mask = Mask({})

    def keep(self, values: Mapping[str, str]) -> None:
        if not values.items() <= self._known.keys():
            self._known |= dict.fromkeys(values.items())
            self.mask = Mask({}, *self._known)
