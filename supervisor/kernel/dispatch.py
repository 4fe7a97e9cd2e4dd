"""The one way of every tool call: look up, before-hooks, the tool, after-hooks."""

from collections.abc import Awaitable, Callable

from supervisor.kernel.calls import Call, ToolResult
from supervisor.kernel.events import Events
from supervisor.kernel.registry import GATE, Hook, Offered, Registry

# A hook here takes the call, and returns a result to refuse it with, or None.
BEFORE_TOOL = "before_tool"
# A hook here takes the call and its result, and returns another result, or None.
AFTER_TOOL = "after_tool"


class Dispatch:
    """`on_missing` may wait for a tool that is not offered yet, or say why it won't be."""

    def __init__(
        self,
        registry: Registry,
        events: Events,
        on_missing: Callable[[str], Awaitable[Offered | ToolResult]],
    ) -> None:
        self._registry = registry
        self._events = events
        self._on_missing = on_missing

    async def __call__(self, call: Call) -> ToolResult:
        offered = self._registry.tools.get(call.tool) or await self._on_missing(call.tool)
        if isinstance(offered, ToolResult):
            return offered
        for hook in self._registry.hooks.get(BEFORE_TOOL, ()):
            if refusal := await self._run(hook, call):
                return refusal
        result = await offered.invoke(call)
        for hook in self._registry.hooks.get(AFTER_TOOL, ()):
            result = await self._run(hook, call, result) or result
        return result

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
