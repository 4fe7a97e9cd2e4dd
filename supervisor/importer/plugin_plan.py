"""The plan for one generated plugin, and the grants that come with it. No I/O."""

import re

from msgspec import Struct

from supervisor.importer.values import SECRET_MARKER
from supervisor.importer.wrapper import ServerWrapper
from supervisor.settings import PluginSettings, ToolRules
from supervisor.store.grants import Grant, list_grants

# The generated plugin's one server.
SERVER_NAME = "server"
MAX_TIMEOUT = 3600


class PluginPlan(Struct):
    """A plugin that is to be installed, or already is. Several clients' entries may lead to it.

    label     stands for its source, to which its grants and data belong
    settings  its present settings, if it is installed
    secrets   the store's name for each marker, by the marker's kind and key
    """

    name: str
    label: str
    wrapper: ServerWrapper
    settings: PluginSettings | None
    secrets: dict[tuple[str, str], str] = {}

    def secrets_of(self, wanted_kind: str) -> list[str]:
        return [name for (kind, _), name in self.secrets.items() if kind == wanted_kind]

    @property
    def proposed(self) -> list[Grant]:
        """The grants that it lacks and that need consent, among them the user's own secrets."""
        grants = [*self.wrapper.proposed, *self._secret_grants(shared=True)]
        return [grant for grant in grants if not self._holds(grant)]

    @property
    def given(self) -> list[Grant]:
        """The grants that need no consent: its own secrets, its time limits and its tool rules."""
        before = self.settings or PluginSettings()
        tools = strictest_rules(before.tools, self.wrapper.tools)
        grants = [] if self.settings else self._secret_grants(shared=False)
        for key in ("allow", "ask", "deny"):
            if (patterns := getattr(tools, key)) != getattr(before.tools, key):
                grants += [Grant("tools", key, pattern) for pattern in patterns or [""]]
        for key, seconds in self.wrapper.timeouts.items():
            if not self.settings and seconds > getattr(before, key):
                grants.append(Grant(key, str(round(min(seconds, MAX_TIMEOUT)))))
        return grants

    def _holds(self, grant: Grant) -> bool:
        if grant.key == "headers":
            grant = Grant(grant.key, grant.entry, grant.value.partition(":")[0])
        return grant in list_grants(self.settings or PluginSettings())

    def _secret_grants(self, *, shared: bool) -> list[Grant]:
        """The variables and headers with a shared secret, or those without, as grants."""

        def placeholder(marker: re.Match[str]) -> str:
            kind, key = marker.groups()
            return "{{cred:" + self.secrets[kind, key] + "}}"

        grants = []
        for slot, template in self.wrapper.templates.items():
            if ("\0shared:" in template) == shared:
                text = SECRET_MARKER.sub(placeholder, template)
                header = Grant("headers", SERVER_NAME, f"{slot.name}: {text}")
                grants.append(Grant("env", slot.name, text) if slot.key == "env" else header)
        return grants


def strictest_rules(one: ToolRules, other: ToolRules) -> ToolRules:
    allow = other.allow if one.allow is None or one.allow == ("*",) else one.allow
    if allow is not None and other.allow is not None and "*" not in other.allow:
        allow = tuple(pattern for pattern in allow if pattern in other.allow)
    ask, deny = dict.fromkeys(one.ask + other.ask), dict.fromkeys(one.deny + other.deny)
    return ToolRules(allow=allow, ask=tuple(ask), deny=tuple(deny))
