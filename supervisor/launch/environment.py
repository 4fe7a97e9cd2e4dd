"""Placeholders and variables, as Agent Plugins 1.0.0 section 9 has them. Pure."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

INHERITED = ("LANG", "LC_ALL", "TZ")

_PLACEHOLDER = re.compile(r"\$\{(PLUGIN_ROOT|PLUGIN_DATA)\}")


class ChildFolders(Struct, frozen=True):
    """The folders that a child is told about."""

    root: str
    data: str
    home: str
    temp: str

    @property
    def reserved(self) -> dict[str, str]:
        return {"PLUGIN_ROOT": self.root, "PLUGIN_DATA": self.data}


def expand(text: str, anchors: ChildFolders) -> str:
    """Replace both placeholders in one pass: what a replacement brings in is not scanned."""
    return _PLACEHOLDER.sub(lambda match: anchors.reserved[match[1]], text)


def compose_environment(
    ours: Mapping[str, str],
    declared: Mapping[str, str],
    granted: Mapping[str, str],
    anchors: ChildFolders,
    path: Sequence[str],
) -> dict[str, str]:
    """A base, then the plugin's own variables, the user's, and the two that nobody overrides."""
    return {
        **ours,
        "PATH": ":".join(path),
        "HOME": anchors.home,
        "TMPDIR": anchors.temp,
        # Under Landlock /etc/gitconfig is unreadable rather than absent, and git stops at that.
        "GIT_CONFIG_NOSYSTEM": "1",
        **{name: expand(value, anchors) for name, value in declared.items()},
        **granted,
        **anchors.reserved,
    }
