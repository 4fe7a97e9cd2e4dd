"""A table of named entries, each of which loads or is skipped on its own."""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from supervisor.bundle.diagnostics import LIMIT_RULE, Diagnostic, InvalidEntry, quote
from supervisor.bundle.stdio import StdioServer, unexpanded_variables

_NAME_LENGTH = 256

Entry = TypeVar("Entry")


class EntryParser(Struct, frozen=True):
    """What a file calls its entries, and the section and rule of an ordinary fault in one."""

    noun: str
    section: str
    rule: str
    origin: str

    def parse(
        self,
        entries: dict[str, Any],
        parse_entry: Callable[[str, dict[str, Any]], Entry | InvalidEntry],
        limit: int,
    ) -> tuple[tuple[Entry, ...], list[Diagnostic]]:
        """Return the valid entries, sorted by name, and what there is to say of the rest."""
        valid, found = [], []
        if len(entries) > limit:
            message = (
                f"There are {len(entries):,} {self.noun}s, and only the first {limit:,} by name"
                " are read; split the plugin."
            )
            found.append(Diagnostic(self.section, LIMIT_RULE, self.origin, message))
        for name in sorted(entries)[:limit]:
            parsed = _outer_fault(name, entries[name]) or parse_entry(name, entries[name])
            if isinstance(parsed, InvalidEntry):
                found.append(self._skipped(name, parsed))
                continue
            valid.append(parsed)
            if isinstance(parsed, StdioServer) and (variables := unexpanded_variables(parsed)):
                found.append(self._unexpanded(name, variables))
        return tuple(valid), found

    def _skipped(self, name: str, fault: InvalidEntry) -> Diagnostic:
        message = f"The {self.noun} {quote(name)} is skipped: {fault.message}."
        section, rule = fault.section or self.section, fault.rule or self.rule
        return Diagnostic(section, rule, self.origin, message)

    def _unexpanded(self, name: str, variables: list[str]) -> Diagnostic:
        listed = ", ".join(map(quote, variables[:8])) + ", ..." * (len(variables) > 8)
        message = (
            f'The {self.noun} {quote(name)} loads, but ${{NAME}} in its "env" stays literal;'
            f" grant the real values in the plugin's config with secrets = [{listed}], or env."
        )
        return Diagnostic("9.2", "env-reference-not-expanded", self.origin, message)


def _outer_fault(name: str, entry: object) -> InvalidEntry | None:
    if not 0 < len(name) <= _NAME_LENGTH or not name.isprintable():
        return InvalidEntry(f"give it a name of 1 to {_NAME_LENGTH} printable characters")
    if not isinstance(entry, dict):
        return InvalidEntry("make the entry an object")
    return None
