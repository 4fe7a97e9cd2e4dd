"""Keep the registry in step with the children's catalogues."""

import functools
from collections.abc import Sequence

from attrs import frozen

from supervisor.bundle import Diagnostic
from supervisor.kernel import skills
from supervisor.kernel.child import Child
from supervisor.kernel.delivery import deliver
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
        assert self.child.catalogue is not None
        for name in self.names:
            tool, own_name = self.child.catalogue.tools[name]
            registry.add_tool(tool, functools.partial(deliver, self.child, own_name))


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
