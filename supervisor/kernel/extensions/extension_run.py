"""An executable extension's part in one run, over all of its processes."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import trio
from msgspec import Struct, field
from msgspec.structs import replace

from supervisor.extproto import methods
from supervisor.extproto.messages import Filter, Interest, Nothing, Verdict
from supervisor.extproto.methods import Method, ParamsT, ResultT
from supervisor.ipc import NoReply
from supervisor.kernel.extensions.powers import filter_matches
from supervisor.kernel.extensions.run_sync import RunSync
from supervisor.kernel.model.calls import Call, Tool
from supervisor.kernel.runs.participants import ALWAYS
from supervisor.kernel.runs.registry import RegisteredTool
from supervisor.kernel.runs.run import Run

if TYPE_CHECKING:
    from supervisor.kernel.extensions.pool import ExtensionPool


# One that answers probes but misses every deadline would otherwise slow each call for good.
MAX_MISSES = 3
BENCHED_SECONDS = 60

_ABOUT_CALLS = (
    methods.BEFORE_TOOL,
    methods.TOOL_INTERCEPTOR,
    methods.AFTER_TOOL,
    methods.BATCH_INTERCEPTOR,
)
_ids = itertools.count(1)


class ServedCall(Struct):
    """A tool call that it is working on, and the services that are to end with it."""

    call: Call
    scopes: set[trio.CancelScope] = field(default_factory=set)


class ExtensionRun:
    def __init__(self, family: "ExtensionPool", run: Run) -> None:
        self.family, self.run, self.powers = family, run, family.powers
        self.name, self.owner = family.spec.plugin, family.spec.extension
        self.priority = family.enrolment.priority
        self.keep = run.keep(family.spec.config.identity, self.owner)
        self.attendance = RunSync(self, self._adopt)
        self.served: dict[str, ServedCall] = {}
        # Those of the nested calls that it is being asked about.
        self.chains: list[tuple[str, ...]] = []
        # None until a process has answered `begin_run`.
        self._interest: Interest | None = None
        self._services: set[trio.CancelScope] = set()
        self._misses = 0
        self._benched_until = -math.inf

    @property
    def is_withdrawn(self) -> bool:
        return self.family.guests.get(self.run.caller) is not self

    def filter(self, point: Method[Any, Any], tool: Tool | None = None) -> Filter | None:
        if self._interest is None:
            # What a gate guards is not known, so it is everything.
            return ALWAYS if self._guards(point) else None
        wanted = self._interest.wants.get(point.name)
        if wanted and tool:
            is_shown = self.powers.sees(tool.plugin, point) and filter_matches(wanted, tool.name)
            return wanted if is_shown else None
        return wanted

    def may_rewrite(self, tool: Tool) -> bool:
        wants = any(
            self.filter(point, tool) for point in (methods.TOOL_INTERCEPTOR, methods.AFTER_TOOL)
        )
        return self.powers.rewrites(tool.plugin) and (wants or self._interest is None)

    def offers(self, own_name: str) -> bool:
        tools = self._interest.tools if self._interest else None
        return tools is None or own_name in tools

    def present(self, offered: RegisteredTool) -> RegisteredTool | None:
        catalogue, interest = self.family.catalogue, self._interest or Interest()
        found = catalogue.tools.get(offered.tool.name) if catalogue else None
        if not (found and self.offers(own_name := found[1])):
            return None
        return replace(
            offered,
            is_self_gated=own_name in interest.self_gated,
            is_bookkeeping=own_name in interest.bookkeeping,
            is_parallel=own_name in interest.parallel,
        )

    async def arrive(self) -> None:
        """Wait for its answer to `begin_run`. A client waits less than the loop does."""
        family, settings = self.family, self.family.spec.settings
        patience = settings.start_timeout if self.run.agent else settings.hook_timeout
        deadline = trio.current_time() + patience * (family.late_begins < MAX_MISSES)
        if isinstance(lost := await self.attendance.reach(deadline, patience), NoReply):
            family.late_begins += lost.timed_out
            self._skipped(methods.BEGIN_RUN, lost)

    async def ask(
        self, point: Method[ParamsT, ResultT], message: ParamsT, chain: tuple[str, ...] = ()
    ) -> ResultT | None:
        wanted = self.filter(point)
        if not wanted or (shown := self.powers.shown(point, message, wanted)) is None:
            return None
        family = self.family
        ticket = family.begin_call(self.run.caller)
        self.chains.append(chain)
        try:
            answer = await self._exchange(point, shown)
        finally:
            self.chains.remove(chain)
            family.end_call(ticket)
        outcome: Any = self._skipped(point, answer) if isinstance(answer, NoReply) else answer
        found: ResultT | None = outcome and self._heed(message, outcome)
        return found

    @contextmanager
    def serving(self, call: Call) -> Iterator[str]:
        """Yields the id by which its services name the call."""
        id = f"c{next(_ids)}"
        self.served[id] = served = ServedCall(call)
        self.chains.append(call.chain)
        try:
            yield id
        finally:
            self.chains.remove(call.chain)
            del self.served[id]
            for scope in served.scopes:
                scope.cancel()

    @contextmanager
    def depending(self, scope: trio.CancelScope) -> Iterator[None]:
        """A service that it is using, which ends with the run."""
        self._services.add(scope)
        try:
            yield
        finally:
            for scopes in (self._services, *(each.scopes for each in self.served.values())):
                scopes.discard(scope)

    async def close(self) -> None:
        """If its extension has been withdrawn, the run goes on, and a successor has its state."""
        if self.is_withdrawn and not self.run.is_closed:
            return
        try:
            await self.ask(methods.RUN_CLOSER, Nothing())
        finally:
            if not self.is_withdrawn:
                del self.family.guests[self.run.caller]
            for scope in self._services:
                scope.cancel()
            self.attendance.end()

    def _guards(self, point: Method[Any, Any]) -> bool:
        return self.powers.is_gate and point is methods.BEFORE_TOOL

    async def _exchange(self, point: Method[Any, ResultT], shown: Any) -> ResultT | NoReply | None:
        seconds, now = self.family.spec.settings.hook_timeout, trio.current_time()
        if now < self._benched_until and not self._guards(point):
            why = f"it missed {MAX_MISSES} deadlines in a row, and rests for {BENCHED_SECONDS} s"
            return NoReply(why, reached=False)
        patience, interest = math.inf if self._guards(point) else seconds, self._interest
        while True:
            answer: ResultT | NoReply | None
            if isinstance(
                dialogue := await self.attendance.reach(now + seconds, patience), NoReply
            ):
                answer = dialogue
                break
            # A new process may want other things than the one before.
            if self._interest is not interest:
                tool = (
                    Tool(shown.tool, shown.plugin, "", b"")
                    if point is methods.BEFORE_TOOL
                    else None
                )
                if not self.filter(point, tool):
                    return None
            deadline = trio.current_time() + seconds
            answer = await dialogue.put(point, shown, self.attendance.id, deadline)
            # Only what a dead process provably never read goes to its successor.
            if not (isinstance(answer, NoReply) and answer.closed and not answer.reached):
                break
        if not isinstance(answer, NoReply):
            self._misses = self._misses if point.is_notification else 0
        elif answer.timed_out:
            self._misses += 1
            if self._misses >= MAX_MISSES:
                self._benched_until = trio.current_time() + BENCHED_SECONDS
            return NoReply(f"it did not answer within {seconds:g} s (hook_timeout)", True)
        return answer

    def _skipped(self, point: Method[Any, Any], lost: NoReply) -> Verdict | None:
        why = lost.reason.partition("\n")[0].rstrip(".")
        if self._guards(point):
            self.family.reporter.warn(
                "extension-failed", f"it is a gate, so calls are refused: {why}"
            )
            return Verdict(f"this gate is down ({why})")
        self.family.reporter.warn("extension-failed", f"it was skipped at {point.name}: {why}")
        return None

    def _heed(self, message: object, answer: ResultT) -> ResultT:
        kept, missing = self.powers.heeded(message, answer)
        for power in sorted(missing):
            self.family.point_out(power)
        found: ResultT = kept
        return found

    def _adopt(self, answer: Interest) -> None:
        family = self.family
        interest = Interest(tools=()) if answer.decline else self._heed(None, answer)
        family.late_begins = 0
        about_calls = (point for point in _ABOUT_CALLS if point.name in interest.wants)
        for point in () if family.spec.config.plugin.servers else about_calls:
            if not self.powers.sees("", point) and "*" in interest.wants[point.name].tools:
                family.point_out("gate" if point is methods.BEFORE_TOOL else "calls")
        if interest != self._interest:
            self._interest = interest
            self.run.reconsider()
            if self.run.takes_part(self):  # Its client may have listed the tools already.
                family.context.list_changes.note("tools")
