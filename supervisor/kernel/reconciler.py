"""Bring the kernel's pools in line with the plugins to be run, at the start and on reload."""

from collections.abc import Mapping, Sequence

import trio
from msgspec import Struct

from supervisor.bundle import Diagnostic
from supervisor.kernel.extensions.pool import ExtensionPool, MissingGate, extension_spec
from supervisor.kernel.model.restart import RestartCause
from supervisor.kernel.model.storage import ConfiguredPlugin
from supervisor.kernel.routing.publisher import ToolPublisher
from supervisor.kernel.routing.skills import SkillTool
from supervisor.kernel.servers.context import KernelContext
from supervisor.kernel.servers.pool import PoolState, ServerPool
from supervisor.kernel.servers.spec import server_spec
from supervisor.layout import HostPaths
from supervisor.settings import GatewaySettings, RestartPolicy


class DesiredState(Struct, frozen=True):
    """What the kernel is to run: all that a reload can change.

    `rejected` has the plugins that did not load, by folder. `missing_gates` names the plugins that
    the user made gates, but that cannot run as such; while there is one, every call is refused.
    """

    plugins: Sequence[ConfiguredPlugin]
    rejected: Mapping[str, Diagnostic]
    paths: HostPaths
    restart_policy: RestartPolicy
    gateway: GatewaySettings
    missing_gates: Sequence[str] = ()

    @property
    def roots(self) -> dict[str, str]:
        return {config.plugin.name: config.plugin.root for config in self.plugins}


class Reconciler:
    """Creates a pool for each server and extension, and retires the pools of changed plugins."""

    def __init__(self, context: KernelContext, publisher: ToolPublisher) -> None:
        self.plugins: dict[str, ConfiguredPlugin] = {}
        self._context = context
        self._publisher = publisher
        self._retired: list[ServerPool] = []
        self._unstarted: list[ServerPool] = []
        self._missing_gates: dict[str, MissingGate] = {}

    def all_pools(self) -> list[ServerPool]:
        """The pools in service, and the retired ones whose processes have not ended yet."""
        self._retired = [pool for pool in self._retired if not pool.ended.is_set()]
        return [*self._publisher.pools, *self._retired]

    def apply(self, desired: DesiredState) -> dict[str, str]:
        """Replace the pools of plugins that differ. Return "added", "removed" or "changed" by name.

        The new pools do nothing until `start_new_pools`.
        """
        old, events = self.plugins, self._context.events
        new = {config.plugin.name: config for config in desired.plugins}
        kept = {name for name in old.keys() & new.keys() if _is_same(old[name], new[name])}
        self.plugins = {name: old[name] if name in kept else new[name] for name in new}
        events.diagnostics = {name: events.diagnostics.get(name, []) for name in kept}
        for folder, rejection in desired.rejected.items():
            events.diagnose(folder, "", rejection)

        old_pools = self._publisher.pools
        ejected = {pool.spec.id for pool in old_pools if pool.state is PoolState.EJECTED}
        for pool in old_pools:
            if pool.spec.plugin not in kept:
                pool.retire()
            else:
                for child in pool.children.values():
                    child.retry()
        self._retired = [pool for pool in self.all_pools() if pool.is_retired]
        pools: list[ServerPool] = []
        for name, config in self.plugins.items():
            running = [pool for pool in old_pools if pool.spec.plugin == name]
            pools += running if name in kept else self._create_pools(config, ejected)
        self._publisher.set_pools(pools, SkillTool(c.plugin for c in self.plugins.values()))
        self._set_missing_gates(desired.missing_gates)

        changes = {name: "changed" if name in old else "added" for name in new if name not in kept}
        return changes | {name: "removed" for name in old if name not in new}

    def start_new_pools(self, nursery: trio.Nursery) -> None:
        predecessors = {pool.spec.id: pool.ended for pool in self._retired}
        while self._unstarted:
            pool = self._unstarted.pop(0)
            nursery.start_soon(pool.run, predecessors.get(pool.spec.id), name=pool.spec.id)

    def _create_pools(self, config: ConfiguredPlugin, ejected: set[str]) -> list[ServerPool]:
        """The pools of one plugin. Those that the user ejected before a reload stay ejected."""
        plugin, context, publisher = config.plugin, self._context, self._publisher
        for diagnostic in (*plugin.diagnostics, *config.config_diagnostics):
            context.events.diagnose(plugin.name, "", diagnostic)
        budget = context.share_of_budget()
        specs = [server_spec(config, server, context) for server in plugin.servers]
        pools = [ServerPool(spec, context, budget, publisher.update) for spec in specs]
        specs = [extension_spec(config, program, context) for program in plugin.extensions]
        pools += [ExtensionPool(spec, context, budget, publisher) for spec in specs]
        for pool in pools:
            if pool.spec.id in ejected:
                pool.apply_to_all(RestartCause.EJECT)
        self._unstarted += pools
        return pools

    def _set_missing_gates(self, plugins: Sequence[str]) -> None:
        for name in self._missing_gates:
            self._publisher.registry.unload(name)
        # A name is shortened, so two plugins may come to the same one.
        self._missing_gates = {gate.name: gate for gate in map(MissingGate, plugins)}
        for gate in self._missing_gates.values():
            self._publisher.registry.load(gate)


def _is_same(old: ConfiguredPlugin, new: ConfiguredPlugin) -> bool:
    """Extensions are compared too: a fingerprint may miss a change, such as a gate that is gone."""
    return (
        old.plugin.root == new.plugin.root
        and old.settings == new.settings
        and old.fingerprint == new.fingerprint
        and old.revision == new.revision
        and old.plugin.extensions == new.plugin.extensions
    )
