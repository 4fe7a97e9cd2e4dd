"""The references to variables that the vendors' layouts allow in a server's entry. Pure."""

import re
from collections.abc import Callable, Iterator, Mapping

import attrs

from supervisor.bundle.credentials import RESERVED_NAMES

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,127}")
WORKSPACE = "WORKSPACE"

# A default may hold references of its own, one level deep.
_REFERENCE = re.compile(
    rf"\$\{{(?:env:|user_config\.)?({NAME.pattern})(?::-((?:[^{{}}]++|\{{[^{{}}]*+\}})*+))?\}}"
)
_ALIASES = {
    "CLAUDE_PLUGIN_ROOT": "PLUGIN_ROOT",
    "CODEX_PLUGIN_ROOT": "PLUGIN_ROOT",
    "CURSOR_PLUGIN_ROOT": "PLUGIN_ROOT",
    "extensionPath": "PLUGIN_ROOT",
    "CLAUDE_PLUGIN_DATA": "PLUGIN_DATA",
    "CLAUDE_PROJECT_DIR": WORKSPACE,
    "CURSOR_PROJECT_DIR": WORKSPACE,
    "workspaceFolder": WORKSPACE,
    "workspacePath": WORKSPACE,
    "userHome": "HOME",
}


@attrs.frozen
class DeclaredVariables:
    """Marks a server whose references are resolved at launch, with what its manifest declares."""

    defaults: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    # Those to ask for as secrets, not as plain values.
    secrets: tuple[str, ...] = ()

    def fill(self, text: str, granted: Callable[[str], str | None]) -> tuple[str, list[str]]:
        """Replace references in one pass. Those without a value stay, and are listed."""
        missing = []

        def replace(found: re.Match[str]) -> str:
            name = _ALIASES.get(found[1], found[1])
            if name in RESERVED_NAMES:
                return f"${{{name}}}"
            value = granted(name)
            if value or (value is not None and found[2] is None):
                return value
            if default := self.defaults.get(name):
                return default
            if found[2] is not None:
                return _REFERENCE.sub(replace, found[2])
            if default is None:
                missing.append(name)
                return found[0]
            return ""

        return _REFERENCE.sub(replace, text), missing


def referenced_names(text: str) -> Iterator[str]:
    """The name in each reference, but for the anchors."""
    for found in _REFERENCE.finditer(text):
        if (name := _ALIASES.get(found[1], found[1])) not in RESERVED_NAMES:
            yield name
            yield from referenced_names(found[2] or "")


def standard_placeholders(text: str) -> str:
    """Spell the vendors' names for the root, the data folder and "/" as the standard does."""

    def replace(found: re.Match[str]) -> str:
        name = _ALIASES.get(found[1], found[1])
        return f"${{{name}}}" if name in RESERVED_NAMES else found[0]

    return _REFERENCE.sub(replace, text.replace("${/}", "/").replace("${pathSeparator}", "/"))
