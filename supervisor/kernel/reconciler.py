"""The plugins that a kernel runs, and the change from one set of them to another."""

import math
from collections.abc import Callable, Mapping, Sequence

import trio
from msgspec import Struct

from supervisor.bundle import Diagnostic
from supervisor.kernel.extensions.pool import ExtensionPool
from supervisor.kernel.extensions.registration import MissingGate
from supervisor.kernel.model.calls import Caller
from supervisor.kernel.model.storage import ConfiguredPlugin
from supervisor.kernel.routing.publisher import ToolPublisher
from supervisor.kernel.routing.skills import SkillTool
from supervisor.kernel.runs.registry import Registry
from supervisor.kernel.servers.context import KernelContext
from supervisor.kernel.servers.pool import ServerPool
from supervisor.launch import HostPaths
from supervisor.settings import GatewaySettings, RestartPolicy


class DesiredState(Struct, frozen=True):
    """All that a reload can change."""

    plugins: Sequence[ConfiguredPlugin]
    rejected: Mapping[str, Diagnostic]
    paths: HostPaths
    restart_policy: RestartPolicy
    gateway: GatewaySettings
    # The plugins that the user made gates, and that cannot be run as such.
    missing_gates: Sequence[str] = ()

    @property
    def roots(self) -> dict[str, str]:
        return {member.plugin.name: member.plugin.root for member in self.plugins}


class Reconciler:
    def __init__(self, around: KernelContext, offers: ToolPublisher, registry: Registry) -> None:
        self.members: dict[str, ConfiguredPlugin] = {}
        self.families: list[ServerPool] = []
        # Those that a reload has replaced, until their calls have finished.
        self._retiring: list[ServerPool] = []
        self._unstarted: list[tuple[ServerPool, ServerPool | None]] = []
        self._around = around
        self._offers = offers
        self._registry = registry
        self._stand_ins: list[MissingGate] = []

    @property
    def everyone(self) -> list[ServerPool]:
        self._retiring = [family for family in self._retiring if not family.ended.is_set()]
        return [*self.families, *self._retiring]

    def change_to(self, lineup: DesiredState) -> dict[str, str]:
        """Keep what is as it was. Say what was added, removed or changed."""
        old, events = self.members, self._around.events
        new = {member.plugin.name: member for member in lineup.plugins}
        kept = {name for name in old.keys() & new.keys() if _is_same(old[name], new[name])}
        self.members = {name: old[name] if name in kept else new[name] for name in new}
        events.diagnostics = {name: events.diagnostics.get(name, []) for name in kept}
        for folder, rejection in lineup.rejected.items():
            events.diagnose(folder, "", rejection)
        leaving = {str(each): each for each in self.families if each.plugin not in kept}
        for family in leaving.values():
            family.retire()
            if isinstance(family, ExtensionPool):
                family.enrolment.unload()
        self._retiring = [*self.everyone[len(self.families) :], *leaving.values()]
        staying, self.families = self.families, []
        for name, member in self.members.items():
            same = [each for each in staying if each.plugin == name]
            self.families += same if name in kept else self._found(member, leaving)
        self._offers.arrange(
            self.families, SkillTool(each.plugin for each in self.members.values())
        )
        for stand_in in self._stand_ins:
            self._registry.unload(stand_in.name)
        self._stand_ins = [
            *{each.name: each for each in map(MissingGate, lineup.missing_gates)}.values()
        ]
        for stand_in in self._stand_ins:
            self._registry.load(stand_in)
        changes = {name: "changed" if name in old else "added" for name in new if name not in kept}
        return changes | {name: "removed" for name in old if name not in new}

    def start(self, nursery: trio.Nursery) -> None:
        while self._unstarted:
            family, predecessor = self._unstarted.pop(0)
            nursery.start_soon(family.run, predecessor, name=str(family))

    async def await_lists(
        self,
        families: Callable[[], Sequence[ServerPool]],
        caller: Caller,
        wait: float,
        resources: bool = False,
    ) -> None:
        """Start whatever has no list yet, and give it `wait` seconds from its start."""
        while True:
            deadlines = [_await_list(family, caller, resources) for family in families()]
            deadlines = [began + wait for began in deadlines if began > -math.inf]
            if max(deadlines, default=0) <= trio.current_time():
                return
            with trio.move_on_at(max(deadlines)):
                await self._around.changed.wait()

    def _found(
        self, member: ConfiguredPlugin, leaving: Mapping[str, ServerPool]
    ) -> list[ServerPool]:
        plugin, events = member.plugin, self._around.events
        for diagnostic in (*plugin.diagnostics, *member.config_diagnostics):
            events.diagnose(plugin.name, "", diagnostic)
        budget, update = self._around.share_of_budget(), self._offers.update
        families = [
            ServerPool(member, each, self._around, budget, update) for each in plugin.servers
        ]
        families += (
            ExtensionPool(member, each, self._around, budget, self._registry, self._offers)
            for each in plugin.extensions
        )
        for family in families:
            predecessor = leaving.get(str(family))
            family.is_ejected = bool(predecessor and predecessor.is_ejected)
            self._unstarted.append((family, predecessor))
            if isinstance(family, ExtensionPool):
                family.enrolment.ensure_loaded()
        return families


def _await_list(family: ServerPool, caller: Caller, resources: bool) -> float:
    """When the wait for its list began. Resources that are not shared take the caller's child."""
    if family.is_waking:
        return math.inf
    known = family.catalogue
    if known and not (resources and family.scope != "shared" and "resources" in known.capabilities):
        return -math.inf
    child = family.start_for(caller)
    if not child or child.state != "starting" or child.trouble or child.resources is not None:
        return -math.inf
    family.first_sought = min(family.first_sought, child.began)
    return child.began if known else family.first_sought


def _is_same(old: ConfiguredPlugin, new: ConfiguredPlugin) -> bool:
    def essence(member: ConfiguredPlugin) -> object:
        # A fingerprint may miss a change, and a gate's stand-in goes by the new declaration.
        plugin = member.plugin
        return plugin.root, plugin.extensions, member.settings, member.fingerprint

    return essence(old) == essence(new)
