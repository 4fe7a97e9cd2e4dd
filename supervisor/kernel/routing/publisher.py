"""Keep the registry in step with the servers' catalogues, and count the changes."""

import functools
from collections.abc import Iterable, Sequence

from msgspec import Struct

from supervisor.bundle import Diagnostic
from supervisor.kernel.model.calls import refusal
from supervisor.kernel.model.events import Events, Notifier
from supervisor.kernel.model.protocol import LIST_CHANGED
from supervisor.kernel.routing import skills
from supervisor.kernel.routing.dispatch import Rejected
from supervisor.kernel.runs.registry import RegisteredTool, Registrant, Registry
from supervisor.kernel.servers.delivery import call_tool
from supervisor.kernel.servers.pool import ServerPool

# No plugin may have these names, even while plugsup offers no such tool.
RESERVED = frozenset({skills.TOOL, "describe_tool", "search_tools", "call_tool"})


class _FamilyTools(Struct, frozen=True):
    family: ServerPool
    names: Sequence[str]

    @property
    def name(self) -> str:
        return str(self.family)

    def register(self, registry: Registry) -> None:
        family, catalogue, settings = self.family, self.family.catalogue, self.family.settings
        assert catalogue is not None
        for name in self.names:
            ruling = settings.tools.rule_for(catalogue.policy_names(name))
            if ruling != "deny" and name not in family.listing.withheld:
                tool, own_name = catalogue.tools[name]
                invoke = functools.partial(call_tool, family, own_name)
                # An extension is given no secret, and may pass a placeholder on.
                terms = ruling == "ask", None if family.extension else settings.secrets
                owner = family.extension or self.name
                registry.register_tool(
                    RegisteredTool(owner, tool, invoke, *terms, family.extension)
                )


class ToolPublisher:
    """Where prefixes let two servers claim a name, the one listed first has it.

    That holds whichever started first, and even while the first is ejected: a name never passes
    to another plugin because its owner crashed.
    """

    def __init__(self, registry: Registry, events: Events) -> None:
        self.changed = Notifier()
        # How often each kind of list has changed.
        self.versions = dict.fromkeys(LIST_CHANGED, 0)
        # How many changes took a tool away, or altered one.
        self.withdrawals = 0
        self._registry = registry
        self._events = events
        self._claims: dict[ServerPool, frozenset[str]] = {}
        self._others: dict[ServerPool, tuple[object, object]] = {}

    def arrange(self, families: Iterable[ServerPool], own: Registrant) -> None:
        """Offer exactly these, in this order of precedence, and plugsup's `own` tools."""
        before, others = self._listed(self._registry.tools), set(self._others)
        for name in (own.name, *map(str, self._claims)):
            if name in self._registry:
                self._registry.unload(name)
        self._registry.load(own)
        # A successor keeps the names until it has a list, or they would pass to another plugin.
        claims = {str(family): names for family, names in self._claims.items()}
        self._claims = {family: claims.get(str(family), frozenset()) for family in families}
        self._load(self._claims)
        for gone in others - self._claims.keys():
            self._note_others(gone, (None, None))
            del self._others[gone]
        self._note_tools(before, self._listed(self._registry.tools), "", "")

    def claimant(self, name: str) -> ServerPool | None:
        return next((family for family, names in self._claims.items() if name in names), None)

    def why_not(self, name: str) -> Rejected | None:
        """Why the user keeps a tool that some server has from being offered."""
        if not (family := self.claimant(name)) or not family.catalogue:
            return None
        if family.settings.tools.rule_for(family.catalogue.policy_names(name)) == "deny":
            return Rejected(family.plugin, "denied", refusal(name, "the user's policy denies it"))
        if name in family.listing.withheld:
            return Rejected(family.plugin, "withheld", refusal(name, family.listing.why_withheld))
        return None

    def update(self, family: ServerPool) -> None:
        catalogue = family.catalogue
        names = frozenset(catalogue.tools if catalogue else ())
        contested, self._claims[family] = names | self._claims[family], names
        affected = [f for f, claim in self._claims.items() if f is family or claim & contested]
        before = self._listed(contested)
        for each in affected:
            if str(each) in self._registry:
                self._registry.unload(str(each))
        self._load(affected)
        self._note_tools(before, self._listed(contested), family.plugin, family.name)
        if catalogue and family.is_offered:
            own = [child.resources for child in family.children.values() if child.resources]
            resources = [*filter(None, (catalogue.resources, catalogue.templates)), *own]
            self._note_others(family, (catalogue.prompts or None, resources or None))
        else:
            self._note_others(family, (None, None))
        self._point_out_idle_rules(family)

    def refresh(self) -> None:
        """A plugin of the host's has come or gone, and may have taken or freed a name."""
        for family in self._claims:
            self.update(family)
        self.withdrawals += 1
        self.ring("tools")

    def _load(self, families: Iterable[ServerPool]) -> None:
        for family in families:
            if family.is_offered:
                self._registry.load(_FamilyTools(family, self._won_by(family)))

    def _note_tools(
        self, before: dict[str, bytes], after: dict[str, bytes], plugin: str, name: str
    ) -> None:
        if after != before:
            self.withdrawals += not before.items() <= after.items()
            self.ring("tools")
            self._events.emit("tools_changed", plugin, name)

    def _note_others(self, family: ServerPool, now: tuple[object, object]) -> None:
        before, self._others[family] = self._others.get(family, (None, None)), now
        for kind, old, new in zip(("prompts", "resources"), before, now, strict=True):
            if old != new:
                self.ring(kind)

    def ring(self, kind: str) -> None:
        self.versions[kind] += 1
        self.changed.notify()

    def _point_out_idle_rules(self, family: ServerPool) -> None:
        catalogues = [each.catalogue for each in self._claims if each.plugin == family.plugin]
        if all(catalogues):
            tools = (each.policy_names(name) for each in catalogues if each for name in each.tools)
            for pattern in family.settings.tools.unmatched_patterns(tools):
                message = f"the pattern {pattern!r} under `tools` matches none of its tools"
                diagnostic = Diagnostic("7.2.2", "policy-unmatched", "config.toml", message)
                self._events.diagnose(family.plugin, "", diagnostic)

    def _listed(self, names: Iterable[str]) -> dict[str, bytes]:
        tools = self._registry.tools
        return {name: tools[name].tool.raw for name in names if name in tools}

    def _won_by(self, family: ServerPool) -> list[str]:
        names = self._claims[family]
        lost = {name for name in names if name in RESERVED or name in self._registry.tools}
        for earlier, claim in self._claims.items():
            if earlier is family:
                break
            lost |= names & claim
        if lost:
            message = (
                f"{len(lost)} of its tools, such as {min(lost)!r}, are withheld because the name "
                "is taken. Give the plugin a prefix of its own"
            )
            diagnostic = Diagnostic("7.2.2", "tool-name-taken", family.origin, message)
            self._events.diagnose(family.plugin, family.name, diagnostic)
        return sorted(names - lost)
