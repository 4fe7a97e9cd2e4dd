"""What a client's rules mean for one server. No I/O: `rule_files` reads the rules.

A rule names a server or its tools, so it stops matching once plugsup serves them under new names.
It is therefore carried over into the plugin's `ToolRules`. One that plugsup cannot express, such as
a rule for some arguments only, is carried over as nearly as it can be, and is an *obstacle*: a
reason to leave the server in its client, where the rule works as it was written.
"""

import re
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

from supervisor.importer.values import ENTRY_NAME

# Of one server's allow rules with its deny rules. A stranger's project may have written both.
MAX_COMPARISONS = 2000
# These have no way to put plugsup's question to their user, so `ask` would refuse every call.
_CANNOT_ASK = ("gemini", "opencode", "zed")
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

    @property
    def is_for_full_names(self) -> bool:
        return (self.server, self.argv, self.url) == (None, None, None)

    def names(self, launch: ServerLaunch) -> bool:
        if self.argv is not None:
            return self.argv == launch.argv
        if self.url is not None:
            return bool(launch.url) and fnmatchcase(launch.url, self.url)
        return fnmatchcase(_plain(launch.name).lower(), _plain(self.server or "").lower())


class CarriedRules(Struct):
    """The patterns that a server's plugin gets from its client's rules, and any obstacle."""

    ask: list[str] = []
    deny: list[str] = []
    obstacle: str | None = None


class ClientRules(Struct):
    """All that a client says about its servers outside their own entries.

    rules         a later "allow" overrides an earlier rule. Other "allow" rules are left out
    allowed       if not None, the only servers that it starts
    call_timeout  the seconds for a call of a server that sets none; 0 if it has no limit
    """

    client: str
    rules: list[ClientRule] = []
    allowed: list[ClientRule] | None = None
    call_timeout: float = 0

    def starts(self, launch: ServerLaunch) -> bool:
        """Whether its list of allowed servers, if it has one, lets this one start."""
        if self.allowed is None:
            return True
        # Where a list has commands or URLs, a name is not enough for a server of that kind.
        exact = [rule for rule in self.allowed if (rule.url if launch.url else rule.argv)]
        return any(rule.names(launch) for rule in exact or self.allowed)

    def is_disabled(self, launch: ServerLaunch) -> bool:
        denials = (rule for rule in self.rules if rule.action == "deny" and not rule.condition)
        return not self.starts(launch) or any("*" in self._tools(r, launch) for r in denials)

    def carry_over(self, launch: ServerLaunch) -> CarriedRules:
        carried, comparisons = CarriedRules(), 0
        for rule in self.rules:
            if not (tools := self._tools(rule, launch)):
                continue
            if rule.action == "allow":
                comparisons += len(tools) * len(carried.deny)
                if comparisons > MAX_COMPARISONS:
                    carried.obstacle = "it has too many allow rules among its deny rules"
                elif any(_overlap(tool, denied) for tool in tools for denied in carried.deny):
                    carried.obstacle = f"{self.client} makes an exception to a deny rule for it"
            elif "*" in self._tools(rule, ServerLaunch(ENTRY_NAME)):
                continue  # It covers all of plugsup's tools too, so the client goes on applying it.
            elif rule.action == "ask":
                carried.ask += tools
                if self.client in _CANNOT_ASK:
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

    def _tools(self, rule: ClientRule, launch: ServerLaunch) -> list[str]:
        """The patterns for the own names of this server's tools that the rule covers."""
        if not rule.is_for_full_names:
            return [rule.tool] if rule.names(launch) else []
        return _after_prefix(rule.tool, _PREFIXES[self.client].format(_plain(launch.name)))


def _plain(name: str) -> str:
    """A server's name as clients write it in a tool's. A pattern keeps its stars."""
    return re.sub(r"[^\w*-]", "_", name, flags=re.A)


def _overlap(one: str, other: str) -> bool:
    return fnmatchcase(one, other) or fnmatchcase(other, one)


def _after_prefix(pattern: str, prefix: str) -> list[str]:
    """The patterns that match a name's rest, if `pattern` is to match `prefix` and that rest."""
    if "*" not in pattern and "?" not in pattern:
        return [pattern.removeprefix(prefix)] if pattern[:-1].startswith(prefix) else []
    rests = {re.sub(r"\*+", "*", pattern)}
    for character in prefix:
        starred = {rest for rest in rests if rest.startswith("*")}
        rests |= {rest[1:] for rest in starred}
        rests = starred | {rest[1:] for rest in rests if rest[:1] in (character, "?")}
        if not rests or "*" in rests:
            break
    return ["*"] if "*" in rests else sorted(rests - {""})
