"""Wait for tools and lists whose servers have not published them yet."""

from collections.abc import Collection

import trio

from supervisor.kernel.model.calls import Call, Caller, Rejected, refusal
from supervisor.kernel.model.events import Notifier
from supervisor.kernel.model.names import could_name
from supervisor.kernel.routing.publisher import ToolPublisher
from supervisor.kernel.runs.runs import Runs
from supervisor.kernel.servers.delivery import unavailable
from supervisor.kernel.servers.pool import PoolState, ServerPool


class ToolWaiter:
    """Starts the servers that a caller needs, and waits for them as long as that makes sense."""

    def __init__(self, publisher: ToolPublisher, runs: Runs, state_changed: Notifier) -> None:
        self._publisher = publisher
        self._runs = runs
        self._tools = runs.registry.tools
        self._state_changed = state_changed

    async def wait_for_lists(self, caller: Caller, seconds: float, *, resources: bool) -> None:
        """Start each server that has no lists yet, and give it `seconds` from its start."""
        _retry_ejected(self._publisher.pools, caller)
        while True:
            pools = self._publisher.pools
            starts = [pool.start_listing_for(caller, resources=resources) for pool in pools]
            deadline = max((start + seconds for start in starts if start is not None), default=0)
            if deadline <= trio.current_time():
                return
            with trio.move_on_at(deadline):
                await self._state_changed.wait()

    async def wait_for_servers(self, caller: Caller, deadline: float) -> None:
        """Start all that have no lists yet, and wait for the servers, but not the extensions."""
        await self.wait_for_lists(caller, 0, resources=False)
        with trio.move_on_at(deadline):
            while self.unlisted_servers(caller):
                await self._state_changed.wait()

    def unlisted_servers(self, caller: Caller) -> list[ServerPool]:
        """The servers whose first lists are yet to come. Any that is idle is started."""
        servers = (pool for pool in self._publisher.pools if not pool.spec.extension)
        return [p for p in servers if p.start_listing_for(caller, resources=False) is not None]

    async def wait_for_first_starts(self, plugins: Collection[str], caller: Caller) -> None:
        """Wait until each server of these plugins has its lists, or has failed once."""
        await self.wait_for_lists(caller, 0, resources=False)
        while any(
            child.is_on_first_start
            for pool in self._publisher.pools
            if pool.spec.plugin in plugins and not pool.catalogue
            for child in pool.children.values()
        ):
            await self._state_changed.wait()

    async def wait_for_tool(self, call: Call) -> Rejected | None:
        """Wait for an unregistered tool. Return a rejection if it is denied, withheld or down.

        None means that the tool is registered now, or that no server knows it.
        """
        while True:
            await self._wait_for_servers(call)
            pool = self._publisher.owner_of(call.tool)
            if pool and not pool.is_offered_to(call.caller):
                reason = f"it is for other projects. See `projects` in {pool.spec.plugin}'s config"
                return Rejected(pool.spec.plugin, "denied", refusal(call.tool, reason))
            if call.tool not in self._tools:
                return self._explain_missing(call)
            if run := self._runs.by_caller.get(call.caller):
                await run.refresh()
            # Its server may have been ejected again during the refresh.
            if call.tool in self._tools:
                return None

    async def _wait_for_servers(self, call: Call) -> None:
        """Wait until the tool is registered, or no server that might have it is starting."""
        _retry_ejected(self._candidates(call.tool), call.caller)
        timeouts = (pool.spec.settings.call_timeout for pool in self._candidates(call.tool))
        with trio.move_on_after(max(timeouts, default=0)):
            while call.tool not in self._tools:
                starting = [p for p in self._candidates(call.tool) if _try_start(p, call.caller)]
                if not starting:
                    return
                await self._state_changed.wait()

    def _explain_missing(self, call: Call) -> Rejected | None:
        if rejected := self._publisher.policy_rejection(call.tool):
            return rejected
        offered = (pool for pool in self._candidates(call.tool) if pool.is_offered_to(call.caller))
        unlisted = (pool for pool in offered if pool.catalogue is None)
        if pool := self._publisher.owner_of(call.tool) or next(unlisted, None):
            result = unavailable(pool, pool.child_for(call.caller), call)
            return Rejected(pool.spec.plugin, "unavailable", result)
        return None

    def _candidates(self, tool: str) -> list[ServerPool]:
        """The servers that, by their prefix, might have this tool once they have started.

        A server whose lists are cached may have gained a tool since.
        """
        is_unknown = not self._publisher.owner_of(tool)
        return [
            pool
            for pool in self._publisher.pools
            if could_name(pool.spec.prefix, tool)
            and (not pool.is_published or (is_unknown and pool.listing.is_cached))
        ]


def _retry_ejected(pools: list[ServerPool], caller: Caller) -> None:
    """Have the caller's ejected children see whether the cause has gone."""
    for pool in pools:
        if child := pool.children.get(pool.scope_of(caller)):
            child.retry()


def _try_start(pool: ServerPool, caller: Caller) -> bool:
    """Start the caller's child if it is idle. Return whether the pool may soon have tools."""
    if pool.state is PoolState.LOADING:
        return True
    child = pool.start_child_for(caller)
    return child is not None and child.may_soon_run
