"""`{{cred:NAME}}`, and the secrets that one process of a child was started with. Pure."""

import re
from collections.abc import Mapping

import msgspec
from msgspec import Raw

from supervisor.kernel.secrets.masking import Mask
from supervisor.settings import PLACEHOLDER

MAX_PLACEHOLDERS = 100
# In JSON these bytes can stand only inside a string, and never inside an escape.
_IN_JSON = re.compile(PLACEHOLDER.pattern.encode())


def secrets_named_in_arguments(arguments: Raw) -> list[str]:
    """One for each placeholder, up to one past the limit."""
    names: list[str] = []
    found = _IN_JSON.search(arguments)
    while found and len(names) <= MAX_PLACEHOLDERS:
        names.append(found[1].decode())
        found = _IN_JSON.search(arguments, found.end())
    return names


class ProcessSecrets:
    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values
        self.mask = Mask(values)

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def fill_text(self, text: str) -> str:
        return PLACEHOLDER.sub(lambda found: self[found[1]], text)

    def fill_arguments(self, arguments: Raw) -> Raw:
        """Dispatch has made sure that every name is granted."""
        return Raw(
            _IN_JSON.sub(
                lambda found: msgspec.json.encode(self[found[1].decode()])[1:-1], arguments
            )
        )


class KnownSecrets:
    """Every secret that has been put to use, so that no extension is told one."""

    def __init__(self) -> None:
        # A name has several values while an old process outlives a change of it.
        self._known: dict[tuple[str, str], None] = {}
        self.mask = Mask({})

    def remember(self, values: Mapping[str, str]) -> None:
        if not values.items() <= self._known.keys():
            self._known |= dict.fromkeys(values.items())
            self.mask = Mask({}, *self._known)
