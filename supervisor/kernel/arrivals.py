"""A call to a tool that is not on offer: wait for its child, or say why it won't come."""

import trio
from attrs import frozen

from supervisor.kernel.calls import Call, ToolResult
from supervisor.kernel.delivery import NOT_SENT, unavailable
from supervisor.kernel.dispatch import Absent
from supervisor.kernel.events import Bell
from supervisor.kernel.extensions.runs import Runs
from supervisor.kernel.family import Family
from supervisor.kernel.names import could_name
from supervisor.kernel.offers import Offers
from supervisor.kernel.registry import Registry
from supervisor.kernel.roster import Roster


@frozen
class Arrivals:
    _roster: Roster
    _registry: Registry
    _offers: Offers
    _runs: Runs
    _changed: Bell

    async def await_tool(self, call: Call) -> Absent | None:
        """One that has come back may be ejected again while the caller's run takes that in."""
        while not (absent := await self._await_offer(call)) and call.tool in self._registry.tools:
            if run := self._runs.open.get(call.caller):
                await run.ready()
            if call.tool in self._registry.tools:
                break
        return absent

    async def _await_offer(self, call: Call) -> Absent | None:
        """A tool that is not offered may belong to a child that is starting, or is ejected."""
        name = call.tool

        def unready() -> list[Family]:
            likely = (each for each in self._roster.families if could_name(each.prefix, name))
            return [family for family in likely if not family.is_offered]

        def is_coming(family: Family) -> bool:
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
            return Absent(family.plugin, "unavailable", unavailable(child) if child else failure)
        return None
