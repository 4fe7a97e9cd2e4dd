"""What the loader says about a plugin's faults."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import attrs
from msgspec import Struct

from supervisor.bundle.limits import LoadLimits
from supervisor.text import printable

ESCAPE_RULE = "path-escapes-plugin-root"
WRONG_KIND_RULE = "component-location-wrong-kind"
LIMIT_RULE = "limit-exceeded"


@attrs.frozen
class Diagnostic:
    """One fault: the specification's section, a stable rule, the file, and how to fix it."""

    section: str
    rule: str
    origin: str
    message: str


@attrs.frozen
class Rejection:
    """The fault that kept a whole plugin from loading."""

    ok: ClassVar[Literal[False]] = False

    section: str
    rule: str
    origin: str
    message: str

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """The same facts, for callers that report loaded and rejected plugins alike."""
        return (Diagnostic(self.section, self.rule, self.origin, self.message),)


class InvalidEntry(Struct, frozen=True):
    """Why a server or extension entry is skipped. Its file supplies what is left as None."""

    message: str
    section: str | None = None
    rule: str | None = None


def quote(text: str) -> str:
    """Show a plugin's own words, cut short so that the remedy after them always fits."""
    return f'"{printable(text, 80)}"'


def sanitize(diagnostic: Diagnostic, limits: LoadLimits) -> Diagnostic:
    """Make a diagnostic one short line that is safe to print and to encode."""
    return attrs.evolve(
        diagnostic,
        origin=printable(diagnostic.origin, limits.message_length),
        message=printable(diagnostic.message, limits.message_length),
    )


def cap_diagnostics(
    found: Sequence[Diagnostic], origin: str, limits: LoadLimits
) -> list[Diagnostic]:
    """Bound one component's diagnostics, so that a flood in one can't hide another's."""
    kept = [sanitize(diagnostic, limits) for diagnostic in found[: limits.diagnostics]]
    if len(found) > len(kept):
        message = f"{len(found) - len(kept)} more faults are not shown; fix these and check again."
        kept.append(Diagnostic(found[len(kept)].section, LIMIT_RULE, origin, message))
    return kept
