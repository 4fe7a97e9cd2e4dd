"""What a client's rules mean for one server. No I/O: `rule_files` reads the rules.

A rule names a server or its tools, so it stops matching once plugsup serves them under new names.
It is therefore carried over into the plugin's `ToolRules`. One that plugsup cannot express, such as
a rule for some arguments only, is carried over as nearly as it can be, and is an *obstacle*: a
reason to leave the server in its client, where the rule works as it was written.
"""

import functools
import re
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct, field

from supervisor.bundle.limits import WorkBudget
from supervisor.importer.values import ENTRY_NAME

# For all of a table's servers, in comparisons of plain names. A stranger may have written both.
MAX_WORK = 100_000
# These have no way to put plugsup's question to their user, so `ask` would refuse every call.
CANNOT_ASK = ("gemini", "opencode", "zed")
# What a client puts before a tool's own name, where its rules use such full names.
_PREFIXES = {"gemini": "mcp_{}_", "opencode": "{}_"}


class ServerLaunch(Struct, frozen=True):
    """A server as a rule sees it: its name, and its command or URL as they were written."""

    name: str
    argv: tuple[str, ...] = ()
    url: str = ""


class ClientRule(Struct, frozen=True):
    """One rule of a client's, for the servers that match `server`, `argv` or `url`.

    tool       a pattern for a tool's own name; with none of those three, for its full name
    condition  when the rule holds, if not always, as the end of a sentence
    """

    action: Literal["allow", "ask", "deny"]
    tool: str = "*"
    server: str | None = None
    argv: tuple[str, ...] | None = None
    url: str | None = None
    condition: str = ""


class CarriedRules(Struct):
    """The patterns that a server's plugin gets from its client's rules, and any obstacle."""

    ask: list[str] = []
    deny: list[str] = []
    obstacle: str | None = None
    is_disabled: bool = False


class ClientRules(Struct):
    """All that a client says about its servers outside their own entries.

    rules         a later "allow" overrides an earlier rule. Other "allow" rules are left out
    allowed       if not None, the only servers that it starts
    call_timeout  the seconds for a call of a server that sets none; 0 if it has no limit
    budget        the work that is left. `carry_over` raises `OverBudget` once it is spent
    """

    client: str
    rules: list[ClientRule] = []
    allowed: list[ClientRule] | None = None
    call_timeout: float = 0
    budget: WorkBudget = field(default_factory=lambda: WorkBudget(MAX_WORK))

    def carry_over(self, launch: ServerLaunch) -> CarriedRules:
        carried = CarriedRules(is_disabled=not self._starts(launch))
        for rule in self.rules:
            if not (tools := self._tools(rule, launch)):
                continue
            if rule.action == "deny" and "*" in tools and not rule.condition:
                carried.is_disabled = True
            elif rule.action == "allow":
                if any(self._overlap(tool, denied) for tool in tools for denied in carried.deny):
                    carried.obstacle = f"{self.client} makes an exception to a deny rule for it"
            elif "*" in self._tools(rule, ServerLaunch(ENTRY_NAME)):
                continue  # It covers all of plugsup's tools too, so the client goes on applying it.
            elif rule.action == "ask":
                carried.ask += tools
                if self.client in CANNOT_ASK:
                    carried.obstacle = (
                        f"it has an ask rule, and {self.client} can't ask for plugsup"
                    )
                elif rule.condition:
                    carried.obstacle = f"it has an ask rule that holds only {rule.condition}"
            else:
                if rule.condition:
                    carried.obstacle = f"it has a deny rule that holds only {rule.condition}"
                # To deny every tool at all times would leave nothing of the server.
                carried.deny += [tool for tool in tools if tool != "*"]
        return carried

    def _starts(self, launch: ServerLaunch) -> bool:
        """Whether its list of allowed servers, if it has one, lets this one start."""
        if self.allowed is None:
            return True
        self.budget.spend(len(self.allowed))
        # Where a list has commands or URLs, a name is not enough for a server of that kind.
        exact = [rule for rule in self.allowed if (rule.url if launch.url else rule.argv)]
        return any(self._tools(rule, launch) for rule in exact or self.allowed)

    def _tools(self, rule: ClientRule, launch: ServerLaunch) -> list[str]:
        """The patterns for the own names of this server's tools that the rule covers."""
        self.budget.spend(1 + len(launch.name) // 100)
        if rule.argv is not None:
            is_named = rule.argv == launch.argv
        elif rule.url is not None:
            is_named = bool(launch.url) and self._matches(launch.url, rule.url)
        elif rule.server is not None:
            is_named = self._matches(_plain(launch.name.lower()), _plain(rule.server.lower()))
        else:
            return self._after_prefix(rule.tool, _PREFIXES[self.client].format(_plain(launch.name)))
        return [rule.tool] if is_named else []

    def _overlap(self, one: str, other: str) -> bool:
        self.budget.spend(1)
        return self._matches(one, other) or self._matches(other, one)

    def _matches(self, text: str, pattern: str) -> bool:
        if pattern == "*" or not _is_pattern(pattern):
            return pattern in ("*", text)
        self.budget.spend(20 + len(pattern) * (len(pattern) + len(text)) // 100)
        return fnmatchcase(text, pattern)

    def _after_prefix(self, pattern: str, prefix: str) -> list[str]:
        """The patterns for a name's rest, if `pattern` is to match `prefix` and that rest."""
        if not _is_pattern(pattern):
            return [pattern.removeprefix(prefix)] if pattern[:-1].startswith(prefix) else []
        rests = {re.sub(r"\*+", "*", pattern)}
        for character in prefix:
            self.budget.spend(len(rests) * (1 + len(pattern) // 100))
            starred = {rest for rest in rests if rest.startswith("*")}
            rests |= {rest[1:] for rest in starred}
            rests = starred | {rest[1:] for rest in rests if rest[:1] in (character, "?")}
            if not rests or "*" in rests:
                break
        return ["*"] if "*" in rests else sorted(rests - {""})


@functools.cache
def _plain(name: str) -> str:
    """A server's name as clients write it in a tool's. A pattern keeps its stars."""
    return re.sub(r"[^\w*-]", "_", name, flags=re.A)


def _is_pattern(text: str) -> bool:
    return "*" in text or "?" in text
