"""A child's basic variables, and the placeholders of Agent Plugins 1.0.0, section 9."""

import re
from collections.abc import Mapping, Sequence

INHERITED = ("LANG", "LC_ALL", "TZ")

_PLACEHOLDER = re.compile(r"\$\{(PLUGIN_ROOT|PLUGIN_DATA)\}")


def expand(text: str, reserved: Mapping[str, str]) -> str:
    """Replace ${PLUGIN_ROOT} and ${PLUGIN_DATA} with their values in `reserved`.

    It takes one pass, so a placeholder that a value brings in is not replaced.
    """
    return _PLACEHOLDER.sub(lambda match: reserved[match[1]], text)


def basic_variables(search_path: Sequence[str], home: str, temp: str) -> dict[str, str]:
    """The variables that every sandboxed process gets."""
    return {
        "PATH": ":".join(dict.fromkeys(search_path)),
        "HOME": home,
        "TMPDIR": temp,
        # Under Landlock /etc/gitconfig is unreadable rather than absent, and git stops at that.
        "GIT_CONFIG_NOSYSTEM": "1",
    }
