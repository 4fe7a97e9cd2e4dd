"""The one way of every tool call.

look up > policy > before-hooks > credentials > the tool (masked) > after-hooks > audit
"""

import time
from collections.abc import Awaitable, Callable

from attrs import frozen
from msgspec.structs import replace

from supervisor.kernel.approval import REFUSALS, seek_approval
from supervisor.kernel.calls import Call, ToolResult
from supervisor.kernel.events import Events
from supervisor.kernel.records import Audit
from supervisor.kernel.registry import GATE, Hook, Offered, Registry
from supervisor.kernel.secrets import MAX_PLACEHOLDERS, named_in_arguments
from supervisor.text import printable

# A hook here takes the call, and returns a result to refuse it with, or None.
BEFORE_TOOL = "before_tool"
# A hook here takes the call and its result, and returns another result, or None.
AFTER_TOOL = "after_tool"


@frozen
class Absent:
    """Why a tool is not offered: the decision for the audit log, and the caller's result."""

    plugin: str
    decision: str
    result: ToolResult


def refusal(tool: str, why: str) -> ToolResult:
    return ToolResult.failure(f"{tool} was refused: {why}.")


class Dispatch:
    """`on_missing` may wait for a tool that is not offered yet, or say why it won't be."""

    def __init__(
        self,
        registry: Registry,
        events: Events,
        audit: Audit,
        on_missing: Callable[[Call], Awaitable[Offered | Absent]],
    ) -> None:
        self._registry = registry
        self._events = events
        self._audit = audit
        self._on_missing = on_missing

    async def __call__(self, call: Call) -> ToolResult:
        offered = self._registry.tools.get(call.tool) or await self._on_missing(call)
        if isinstance(offered, Offered) and offered.asks:
            offered = await self._ask(offered, call)
            # The child's questions stay within this call, or each round would need a yes.
            call = replace(call, resumption=None)
        if isinstance(offered, Absent):
            self._decide(offered.plugin, call, offered.decision)
            return offered.result
        plugin = offered.tool.plugin
        for hook in self._registry.hooks.get(BEFORE_TOOL, ()):
            if refused := await self._run(hook, call):
                self._decide(plugin, call, "refused-by-hook", hook=hook.owner)
                return refused
        if (names := named_in_arguments(call.arguments)) and (
            refused := self._check_credentials(offered, call, names)
        ):
            return refused
        began, outcome = time.perf_counter(), "cancelled"
        try:
            result = await offered.invoke(call)
            for hook in self._registry.hooks.get(AFTER_TOOL, ()):
                result = await self._run(hook, call, result) or result
            outcome = "error" if result.outline.is_error else "ok"
        finally:
            ms = int((time.perf_counter() - began) * 1e5) / 100
            client, run = call.caller.client, call.caller.run
            self._audit(
                "call",
                plugin,
                server=offered.tool.server,
                tool=call.tool,
                client=client,
                run=run,
                outcome=outcome,
                ms=ms,
            )
        return result

    async def _ask(self, offered: Offered, call: Call) -> Offered | Absent:
        plugin, decision = offered.tool.plugin, await seek_approval(call)
        if decision != "approved":
            return Absent(plugin, decision, refusal(call.tool, REFUSALS[decision]))
        self._decide(plugin, call, decision)
        # The person may have taken minutes.
        now = self._registry.tools.get(call.tool) or await self._on_missing(call)
        if isinstance(now, Offered) and now.tool != offered.tool:
            return Absent(
                plugin, "withheld", refusal(call.tool, "it changed while the user was asked")
            )
        return now

    def _check_credentials(
        self, offered: Offered, call: Call, names: list[str]
    ) -> ToolResult | None:
        why = None
        if ungranted := set(names) - set(offered.secrets):
            why = f"its arguments name the secret {min(ungranted)}, which its plugin is not granted"
        elif len(names) > MAX_PLACEHOLDERS:
            why = f"its arguments name secrets more than {MAX_PLACEHOLDERS} times"
        decision = "secret-refused" if why else "secret-given"
        self._decide(offered.tool.plugin, call, decision, secrets=sorted(set(names)))
        return refusal(call.tool, why) if why else None

    def _decide(self, plugin: str, call: Call, decision: str, **facts: object) -> None:
        who = {"client": call.caller.client, "run": call.caller.run}
        tool = printable(call.tool, 100)
        self._audit("decision", plugin, tool=tool, **who, decision=decision, **facts)

    async def _run(self, hook: Hook, *arguments: object) -> ToolResult | None:
        """A failing hook is skipped, unless it is a gate, which then refuses."""
        try:
            outcome: ToolResult | None = await hook.run(*arguments)
        except Exception as fault:
            self._events.emit("notice", hook.owner, "", f"a hook failed: {fault!r}")
            if hook.priority <= GATE:
                return ToolResult.failure(f"Refused, because the gate {hook.owner} failed.")
            return None
        return outcome
