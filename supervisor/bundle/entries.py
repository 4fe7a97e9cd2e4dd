"""Parse a table of servers or extensions by name, in which a bad entry is skipped on its own."""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from supervisor.bundle.credentials import has_unexpanded_reference
from supervisor.bundle.diagnostics import LIMIT_RULE, Diagnostic, InvalidEntry, quote, quote_some
from supervisor.bundle.stdio import StdioServer

_MAX_NAME_LENGTH = 256

EntryT = TypeVar("EntryT")
_ParseEntry = Callable[[str, dict[str, Any]], EntryT | InvalidEntry]


class EntryParser(Struct, frozen=True):
    """Parses the named entries of the file `origin`, and reports on those that are skipped.

    `noun` is what messages call an entry. `section` and `rule` are for an ordinary invalid entry.
    """

    noun: str
    section: str
    rule: str
    origin: str

    def parse(
        self, entries: dict[str, Any], parse_entry: _ParseEntry[EntryT], limit: int
    ) -> tuple[tuple[EntryT, ...], list[Diagnostic]]:
        """Parse the first `limit` entries by name. Return the valid ones, and the diagnostics."""
        valid, diagnostics = [], []
        if len(entries) > limit:
            count = f"There are {len(entries):,} {self.noun}s"
            message = f"{count}, and only the first {limit:,} by name are read; split the plugin."
            diagnostics.append(Diagnostic(self.section, LIMIT_RULE, self.origin, message))
        for name in sorted(entries)[:limit]:
            parsed = _name_or_type_error(name, entries[name]) or parse_entry(name, entries[name])
            if isinstance(parsed, InvalidEntry):
                message = f"The {self.noun} {quote(name)} is skipped: {parsed.message}."
                section, rule = parsed.section or self.section, parsed.rule or self.rule
                diagnostics.append(Diagnostic(section, rule, self.origin, message))
                continue
            valid.append(parsed)
            if isinstance(parsed, StdioServer) and (warning := self._env_warning(parsed)):
                diagnostics.append(warning)
        return tuple(valid), diagnostics

    def _env_warning(self, server: StdioServer) -> Diagnostic | None:
        """Warn of `env` values that expect an expansion which only the vendors' layouts have."""
        env = server.env
        if server.has_placeholders:
            env = {name: value.replace("${WORKSPACE}", "") for name, value in env.items()}
        names = [name for name, value in env.items() if has_unexpanded_reference(value)]
        if server.variables or not names:
            return None
        message = (
            f'The {self.noun} {quote(server.name)} loads, but ${{NAME}} in its "env" stays literal;'
            f" grant the real values as secrets = [{quote_some(names, 8)}] or as env,"
            " with `plugsup grant --secret` or `--env`."
        )
        return Diagnostic("9.2", "env-reference-not-expanded", self.origin, message)


def _name_or_type_error(name: str, entry: object) -> InvalidEntry | None:
    if not 0 < len(name) <= _MAX_NAME_LENGTH or not name.isprintable():
        return InvalidEntry(f"give it a name of 1 to {_MAX_NAME_LENGTH} printable characters")
    if not isinstance(entry, dict):
        return InvalidEntry("make the entry an object")
    return None
