"""The user's allow, ask and deny rules for a plugin's tools. Pure."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple, TypeAlias

from attrs import frozen

Ruling: TypeAlias = Literal["allow", "ask", "deny"]


class Names(NamedTuple):
    """What a tool is called by its server, and by us."""

    own: str
    prefix: str
    offered: str

    def match(self, pattern: str) -> bool:
        # Only a pattern that spells out the prefix means our name: `git_*` is not `git__*`.
        if self.prefix and pattern.startswith(self.prefix):
            # The offered name may have been shortened.
            names = self.own, self.offered, self.prefix + self.own
            return any(fnmatchcase(name, pattern) for name in names)
        return pattern == self.offered or fnmatchcase(self.own, pattern)


@frozen
class ToolRules:
    # Once given, a tool that no rule names is denied.
    allow: tuple[str, ...] | None = None
    ask: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()

    def ruling(self, tool: Names) -> Ruling:
        if any(map(tool.match, self.deny)):
            return "deny"
        if any(map(tool.match, self.ask)):
            return "ask"
        return "allow" if self.allow is None or any(map(tool.match, self.allow)) else "deny"

    def idle(self, tools: Iterable[Names]) -> list[str]:
        """The patterns that match no tool. A misspelt `deny` would otherwise go unnoticed."""
        patterns = [*self.deny, *self.ask, *(self.allow or ())]
        for tool in tools:
            patterns = [pattern for pattern in patterns if not tool.match(pattern)]
        return patterns
