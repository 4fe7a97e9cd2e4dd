"""The one way of every tool call.

look up > policy > before-hooks > credentials > the tool (masked) > interceptors > audit
"""

import time
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace

from supervisor.ipc import INVALID_PARAMS, Error
from supervisor.kernel.model.calls import Call, Tool, ToolResult, refusal
from supervisor.kernel.model.storage import Audit
from supervisor.kernel.routing.approval import REFUSALS, seek_approval
from supervisor.kernel.runs.hook_chain import HookChain
from supervisor.kernel.runs.registry import RegisteredTool
from supervisor.kernel.runs.run import HookPlan, Run
from supervisor.kernel.runs.runs import Runs
from supervisor.kernel.secrets.placeholders import MAX_PLACEHOLDERS, secrets_named_in_arguments
from supervisor.text import printable

Found: TypeAlias = tuple[RegisteredTool, HookPlan]


class Rejected(Struct, frozen=True):
    """Why a call is not made: the decision for the audit log, and the caller's result."""

    plugin: str
    decision: str
    result: ToolResult
    facts: dict[str, object] = field(default_factory=dict)


def unknown(name: str) -> Rejected:
    message = f"Unknown tool: {printable(name, 100)}"
    result = ToolResult.failure(message, Error(INVALID_PARAMS, message))
    return Rejected("", "unknown", replace(result, is_refusal=True))


def _denied(offered: RegisteredTool, hook: str, why: str) -> Rejected:
    result = refusal(offered.tool.name, f"[{hook}] {why}")
    return Rejected(offered.tool.plugin, "refused-by-hook", result, {"hook": hook})


class Dispatch:
    """`on_missing` may wait for a tool that is not offered yet, or say why it won't be."""

    def __init__(
        self, runs: Runs, audit: Audit, on_missing: Callable[[Call], Awaitable[Rejected | None]]
    ) -> None:
        self._runs = runs
        self._audit = audit
        self._on_missing = on_missing

    async def __call__(self, call: Call) -> ToolResult:
        runs = self._runs
        run = runs.by_caller.get(call.caller) or runs.get_or_create(call.caller)
        run.calls_in_flight += 1
        try:
            return await self._carry_out(run, call)
        finally:
            run.calls_in_flight -= 1

    async def _carry_out(self, run: Run, call: Call) -> ToolResult:
        is_current = run.registry_version == self._runs.registry.version
        found = (is_current and run.find(call.tool)) or await self._look_up(run, call)
        if not call.chain:
            run.ask_and_client = call.ask, call.client
        if not isinstance(found, Rejected) and (run.agent or found[0].needs_approval):
            call, found = await self._consult_policy(run, call, found[0])
        passage = None
        if not isinstance(found, Rejected) and (found[1].is_watched or run.pending_contexts):
            passage = HookChain(run, found[1], call, found[0].tool, found[0].is_bookkeeping)
            found = await self._consult_hooks(run, call, passage, found)
        if isinstance(found, Rejected):
            return await self._refuse(run, call, found, passage)
        offered = found[0]
        names = offered.secrets is not None and secrets_named_in_arguments(call.arguments)
        if names and (absent := self._check_credentials(offered, call, names)):
            return await self._refuse(run, call, absent, passage)
        if run.context_meta:
            call = replace(call, meta={**call.meta, **run.context_meta})
        began, outcome = time.perf_counter(), "cancelled"
        try:
            result = await (run.agent.execute(call, offered) if run.agent else offered.invoke(call))
            outcome = "error" if result.outline.is_error else "ok"
            # A modern client gets a child's questions as a result, and the call is not over.
            if passage and result.outline.result_type != "input_required":
                result = await passage.finish(await passage.intercept(result))
        finally:
            self._audit(
                "call",
                offered.tool.plugin,
                server=offered.tool.server,
                tool=call.tool,
                client=call.caller.client,
                run=call.caller.run,
                outcome=outcome,
                ms=int((time.perf_counter() - began) * 1e5) / 100,
                **({"via": call.chain[-1]} if call.chain else {}),
            )
        return result

    async def _look_up(self, run: Run, call: Call) -> Found | Rejected:
        await run.refresh()
        absent = None if run.find(call.tool) else await self._on_missing(call)
        await run.refresh()
        if run.is_closed:  # Its gates are no longer there to be asked.
            return Rejected("", "run-ended", refusal(call.tool[:100], "its run has ended"))
        return absent or run.find(call.tool) or unknown(call.tool)

    async def _look_again(self, run: Run, call: Call, offered: RegisteredTool) -> Found | Rejected:
        """After a wait, in which there may have been a reload."""
        now = await self._look_up(run, call)
        if isinstance(now, Rejected) or (now[0].tool, now[0].needs_approval) == (
            offered.tool,
            offered.needs_approval,
        ):
            return now
        why = (
            "it changed while the user was asked"
            if offered.needs_approval
            else "it has just changed"
        )
        return Rejected(offered.tool.plugin, "withheld", refusal(call.tool, why))

    async def _consult_hooks(
        self, run: Run, call: Call, passage: HookChain, found: Found
    ) -> Found | Rejected:
        while not (denial := await passage.ask_before_hooks(found[1])):
            if not found[1].before:
                return found
            now = await self._look_again(run, call, found[0])
            if isinstance(now, Rejected) or set(now[1].before) <= set(found[1].before):
                return now
            found = now
        return _denied(found[0], *denial)

    async def _consult_policy(
        self, run: Run, call: Call, offered: RegisteredTool
    ) -> tuple[Call, Found | Rejected]:
        plugin = offered.tool.plugin
        admitted = await run.agent.admit(call, offered) if run.agent else call
        if isinstance(admitted, str):
            return call, Rejected(plugin, "refused-by-loop", refusal(call.tool, admitted))
        call = admitted
        if offered.needs_approval:
            if (decision := await seek_approval(call)) != "approved":
                return call, Rejected(plugin, decision, refusal(call.tool, REFUSALS[decision]))
            self._decide(plugin, call, decision)
            # The child's questions stay within this call, or each round would need a yes.
            call = replace(call, resumption=None)
        return call, await self._look_again(run, call, offered)

    async def _refuse(
        self, run: Run, call: Call, absent: Rejected, passage: HookChain | None
    ) -> ToolResult:
        self._decide(absent.plugin, call, absent.decision, **absent.facts)
        tool = Tool(call.tool[:100], absent.plugin, "", b"")
        if not passage and (plan := run.plan_for(tool)).is_watched:
            passage = HookChain(run, plan, call, tool, run.bookkeeping(call.tool))
        result = absent.result
        return await passage.finish(result, result.text) if passage else result

    def _check_credentials(
        self, offered: RegisteredTool, call: Call, names: list[str]
    ) -> Rejected | None:
        plugin, secrets, why = offered.tool.plugin, sorted(set(names)), None
        if ungranted := set(names) - set(offered.secrets or ()):
            why = f"its arguments name the secret {min(ungranted)}, which its plugin is not granted"
        elif len(names) > MAX_PLACEHOLDERS:
            why = f"its arguments name secrets more than {MAX_PLACEHOLDERS} times"
        if why:
            return Rejected(plugin, "secret-refused", refusal(call.tool, why), {"secrets": secrets})
        self._decide(plugin, call, "secret-given", secrets=secrets)
        return None

    def _decide(self, plugin: str, call: Call, decision: str, **facts: object) -> None:
        who = {"client": call.caller.client, "run": call.caller.run}
        who |= {"via": call.chain[-1]} if call.chain else {}
        tool = printable(call.tool, 100)
        self._audit("decision", plugin, tool=tool, **who, decision=decision, **facts)
