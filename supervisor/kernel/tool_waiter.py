"""A call to a tool that is not on offer: wait for its child, or say why it won't come."""

import trio
from attrs import frozen

from supervisor.kernel.model.calls import Call, ToolResult
from supervisor.kernel.model.events import Notifier
from supervisor.kernel.model.names import could_name
from supervisor.kernel.reconciler import Reconciler
from supervisor.kernel.routing.dispatch import Rejected
from supervisor.kernel.routing.publisher import ToolPublisher
from supervisor.kernel.runs.registry import Registry
from supervisor.kernel.runs.runs import Runs
from supervisor.kernel.servers.delivery import NOT_SENT, unavailable
from supervisor.kernel.servers.pool import ServerPool


@frozen
class ToolWaiter:
    _roster: Reconciler
    _registry: Registry
    _offers: ToolPublisher
    _runs: Runs
    _changed: Notifier

    async def await_tool(self, call: Call) -> Rejected | None:
        """One that has come back may be ejected again while the caller's run takes that in."""
        while not (absent := await self._await_offer(call)) and call.tool in self._registry.tools:
            if run := self._runs.by_caller.get(call.caller):
                await run.refresh()
            if call.tool in self._registry.tools:
                break
        return absent

    async def _await_offer(self, call: Call) -> Rejected | None:
        """A tool that is not offered may belong to a child that is starting, or is ejected."""
        name = call.tool

        def unready() -> list[ServerPool]:
            likely = (each for each in self._roster.families if could_name(each.prefix, name))
            return [family for family in likely if not family.is_offered]

        def is_coming(family: ServerPool) -> bool:
            child = None if family.is_waking else family.start_for(call.caller)
            return family.is_waking or (
                child is not None and child.state in ("starting", "backoff")
            )

        with trio.move_on_after(max((f.settings.call_timeout for f in unready()), default=0)):
            while name not in self._registry.tools and any([*map(is_coming, unready())]):
                await self._changed.wait()
        if name in self._registry.tools:
            return None
        if absent := self._offers.why_not(name):
            return absent
        unlisted = (family for family in unready() if family.catalogue is None)
        if family := self._offers.claimant(name) or next(unlisted, None):
            child = family.child_for(call.caller)
            failure = ToolResult.lost(f"{family.label} {family.why_no_child}.\n{NOT_SENT}")
            return Rejected(family.plugin, "unavailable", unavailable(child) if child else failure)
        return None
