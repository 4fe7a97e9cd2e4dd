"""Recognise the values in a server's `env` that are credentials, or references to variables."""

import re

# The variables that the launcher sets for every program, whatever the plugin's layout.
RESERVED_NAMES = ("PLUGIN_ROOT", "PLUGIN_DATA")

_SECRET_ENDINGS = ("API_KEY", "TOKEN", "SECRET", "PASSWORD")
_TOKEN = re.compile(
    r"(?:Bearer )?(?:sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|fc-|xox[abprs]-|xapp-"
    r"|(?:AKIA|ASIA)[0-9A-Z]{16}|AIza[\w-]{35}|hf_[A-Za-z0-9]{30}|-----BEGIN [A-Z ]{0,20}PRIVATE)"
)
_REFERENCE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-)?\}")


def is_credential(name: str, value: str) -> bool:
    """Whether the value starts like a known token, or is a literal under a secret's name."""
    if _TOKEN.match(value):
        return True
    return bool(value) and name.upper().endswith(_SECRET_ENDINGS) and not _REFERENCE.search(value)


def has_unexpanded_reference(value: str) -> bool:
    """Whether the value holds a `${NAME}` that the standard layout does not expand."""
    return any(name not in RESERVED_NAMES for name in _REFERENCE.findall(value))
