"""One plugin that wraps a server, and the grants that come with it. Pure."""

from attrs import define, field

from supervisor.importer.values import HOLE
from supervisor.importer.wrapper import ServerWrapper
from supervisor.settings import PluginSettings, ToolRules
from supervisor.store.grants import Grant, list_grants

# The generated plugin's one server.
SERVER_NAME = "server"
MAX_TIMEOUT = 3600


@define
class PluginPlan:
    """One plugin that is to be, or that already is. Several clients' entries may come to it."""

    name: str
    label: str
    wrapper: ServerWrapper
    # Its present settings, if it is installed.
    settings: PluginSettings | None
    # The store's name for each hole.
    secrets: dict[tuple[str, str], str] = field(factory=dict)

    def secrets_of(self, kind: str) -> list[str]:
        return [name for (each, _), name in self.secrets.items() if each == kind]

    @property
    def proposed(self) -> list[Grant]:
        """What it lacks. A secret that the user already has is no part of the server."""
        grants = [*self.wrapper.proposed, *self._filled(shared=True)]
        return [each for each in grants if not self._holds(each)]

    @property
    def given(self) -> list[Grant]:
        """What comes with the server: its own secrets, its time limits and its restrictions."""
        before = self.settings or PluginSettings()
        tools = strictest_rules(before.tools, self.wrapper.tools)
        grants = [] if self.settings else self._filled(shared=False)
        for key in ("allow", "ask", "deny"):
            if (patterns := getattr(tools, key)) != getattr(before.tools, key):
                grants += [Grant("tools", key, each) for each in patterns or [""]]
        for key, seconds in self.wrapper.timeouts.items():
            if not self.settings and seconds > getattr(before, key):
                grants.append(Grant(key, str(round(min(seconds, MAX_TIMEOUT)))))
        return grants

    def _holds(self, grant: Grant) -> bool:
        if grant.key == "headers":
            grant = grant._replace(value=grant.value.partition(":")[0])
        return grant in list_grants(self.settings or PluginSettings())

    def _filled(self, *, shared: bool) -> list[Grant]:
        grants = []
        for (key, name), template in self.wrapper.templates.items():
            if ("\0shared:" in template) == shared:
                text = HOLE.sub(lambda at: f"{{{{cred:{self.secrets[at[1], at[2]]}}}}}", template)
                header = Grant(key, SERVER_NAME, f"{name}: {text}")
                grants.append(Grant(key, name, text) if key == "env" else header)
        return grants


def strictest_rules(one: ToolRules, other: ToolRules) -> ToolRules:
    allow = other.allow if one.allow is None or one.allow == ("*",) else one.allow
    if allow is not None and other.allow is not None and "*" not in other.allow:
        allow = tuple(each for each in allow if each in other.allow)
    ask, deny = dict.fromkeys(one.ask + other.ask), dict.fromkeys(one.deny + other.deny)
    return ToolRules(allow, tuple(ask), tuple(deny))
