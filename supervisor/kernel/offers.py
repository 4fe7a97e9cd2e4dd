"""Keep the registry in step with the children's catalogues."""

import functools
from collections.abc import Sequence

from attrs import frozen

from supervisor.bundle import Diagnostic
from supervisor.kernel import skills
from supervisor.kernel.child import Child
from supervisor.kernel.delivery import deliver, unavailable
from supervisor.kernel.dispatch import Absent, refusal
from supervisor.kernel.events import Bell, Events
from supervisor.kernel.registry import Registry


@frozen
class _ChildTools:
    child: Child
    names: Sequence[str]

    @property
    def name(self) -> str:
        return str(self.child.key)

    def register(self, registry: Registry) -> None:
        child, catalogue, settings = self.child, self.child.catalogue, self.child.settings
        assert catalogue is not None
        for name in self.names:
            ruling = settings.tools.ruling(catalogue.names(name))
            if ruling != "deny" and name not in child.listing.withheld:
                tool, own_name = catalogue.tools[name]
                invoke = functools.partial(deliver, child, own_name)
                registry.add_tool(tool, invoke, asks=ruling == "ask", secrets=settings.secrets)


class Offers:
    """Where prefixes let two children claim a name, the one listed first has it.

    That holds whichever started first, and even while the first is ejected: a name never passes
    to another plugin because its owner crashed.
    """

    def __init__(self, registry: Registry, events: Events) -> None:
        self.changed = Bell()
        # How many of those changes took a tool away, or altered one.
        self.withdrawals = 0
        self._registry = registry
        self._events = events
        self._claims: dict[Child, frozenset[str]] = {}

    def add(self, child: Child) -> None:
        self._claims[child] = frozenset()

    def claimant(self, name: str) -> Child | None:
        return next((child for child, names in self._claims.items() if name in names), None)

    def why_not(self, name: str) -> Absent | None:
        """Why a tool that some child has is not offered."""
        if not (child := self.claimant(name)) or not child.catalogue:
            return None
        plugin = child.key.plugin
        if child.settings.tools.ruling(child.catalogue.names(name)) == "deny":
            return Absent(plugin, "denied", refusal(name, "the user's policy denies it"))
        if name in child.listing.withheld:
            return Absent(plugin, "withheld", refusal(name, child.listing.why_withheld))
        return Absent(plugin, "unavailable", unavailable(child))

    def update(self, child: Child) -> None:
        names = frozenset(child.catalogue.tools if child.catalogue else ())
        contested, self._claims[child] = names | self._claims[child], names
        affected = [c for c, claim in self._claims.items() if not contested.isdisjoint(claim)]
        affected += [] if child in affected else [child]
        before = self._listed(contested)
        for each in affected:
            if str(each.key) in self._registry:
                self._registry.unload(str(each.key))
        for each in affected:
            if each.is_offered:
                self._registry.load(_ChildTools(each, self._won_by(each)))
        if (after := self._listed(contested)) != before:
            self.withdrawals += not before.items() <= after.items()
            self.changed.ring()
            self._events.emit("tools_changed", child.key.plugin, child.key.name)
        self._point_out_idle_rules(child)

    def _point_out_idle_rules(self, child: Child) -> None:
        plugin = child.key.plugin
        catalogues = [each.catalogue for each in self._claims if each.key.plugin == plugin]
        if all(catalogues):
            tools = (each.names(name) for each in catalogues if each for name in each.tools)
            for pattern in child.settings.tools.idle(tools):
                message = f"the pattern {pattern!r} under `tools` matches none of its tools"
                diagnostic = Diagnostic("7.2.2", "policy-unmatched", "config.toml", message)
                self._events.diagnose(plugin, "", diagnostic)

    def _listed(self, names: frozenset[str]) -> dict[str, bytes]:
        tools = self._registry.tools
        return {name: tools[name].tool.raw for name in names if name in tools}

    def _won_by(self, child: Child) -> list[str]:
        names = self._claims[child]
        lost = names & {skills.TOOL}
        for earlier, claim in self._claims.items():
            if earlier is child:
                break
            lost |= names & claim
        if lost:
            message = (
                f"{len(lost)} of its tools, such as {min(lost)!r}, are withheld because the name "
                "is taken. Give the plugin a prefix of its own"
            )
            diagnostic = Diagnostic("7.2.2", "tool-name-taken", "mcp.json", message)
            self._events.diagnose(child.key.plugin, child.key.name, diagnostic)
        return sorted(names - lost)
