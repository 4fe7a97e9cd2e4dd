"""What a manifest asks the user for. Asking gives a plugin nothing."""

from collections.abc import Iterator

import attrs

from supervisor.bundle.diagnostics import Diagnostic, quote
from supervisor.bundle.extensions import NAMESPACE
from supervisor.bundle.manifest import ORIGIN, Manifest

MAX_ENTRIES = 32
MAX_LENGTH = 300

_KEYS = ("read", "write", "hosts", "secrets", "powers")


@attrs.frozen
class Permissions:
    """Under the names, and in the spelling, of the config keys that would grant them."""

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    powers: tuple[str, ...] = ()
    # Plain variables that a vendor's server refers to. Consent is not enough: each needs a value.
    env: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[tuple[str, str]]:
        for key in _KEYS:
            yield from ((key, entry) for entry in getattr(self, key))


def parse_permissions(manifest: Manifest) -> tuple[Permissions, list[Diagnostic]]:
    table = manifest.extensions.get(NAMESPACE, {}).get("permissions", {})
    problems = map(_problem, table.items()) if isinstance(table, dict) else ["make it an object"]
    if problem := next(filter(None, problems), None):
        message = f'"permissions" in "{NAMESPACE}" is ignored: {problem}.'
        return Permissions(), [Diagnostic("8.1", "permissions-invalid", ORIGIN, message)]
    return Permissions(**{key: tuple(entries) for key, entries in table.items()}), []


def _problem(item: tuple[str, object]) -> str | None:
    key, entries = item
    if key not in _KEYS:
        return f"remove {quote(key)}; a plugin may ask for {', '.join(_KEYS)}"
    if not isinstance(entries, list) or len(entries) > MAX_ENTRIES:
        return f"make {quote(key)} a list of at most {MAX_ENTRIES} strings"
    for entry in entries:
        if not (isinstance(entry, str) and entry.isprintable() and 0 < len(entry) <= MAX_LENGTH):
            return f"{quote(key)} takes printable strings of 1 to {MAX_LENGTH} characters"
        # The user judges a path by how it reads.
        steps = entry.split("/")
        if key in ("read", "write") and (
            steps[0] not in ("", "~", "${WORKSPACE}") or ".." in steps
        ):
            return f'begin {quote(entry)} with /, ~/ or ${{WORKSPACE}}, and use no ".."'
    return None
