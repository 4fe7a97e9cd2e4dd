"""The way from a run's worker thread to the kernel, the model and the disk."""

from collections.abc import Callable, Mapping
from typing import Any

import trio
from attrs import frozen

from supervisor.agent.flows.context import NodeError, ProposedCall
from supervisor.agent.flows.record import ActionResult, FlowRun
from supervisor.agent.flows.store import FlowRunStore
from supervisor.agent.flows.tools import propose, to_action_result
from supervisor.agent.models.interface import Model, ModelRequest
from supervisor.extproto.values import Message
from supervisor.kernel import Caller, Kernel, ToolResult


@frozen
class KernelRuntime:
    kernel: Kernel
    model: Model | None
    store: FlowRunStore
    run: FlowRun
    caller: Caller
    on_say: Callable[[str, str], None] | None

    @property
    def has_model(self) -> bool:
        return self.model is not None

    def complete(self, request: ModelRequest) -> Message:
        assert self.model is not None
        return trio.from_thread.run(self.model.complete, request, lambda text: None).message

    def propose(self, tool: str, arguments: Mapping[str, Any]) -> ProposedCall:
        proposal = trio.from_thread.run_sync(self._propose, tool, arguments)
        # The last moment at which stopping leaves no call in doubt.
        trio.from_thread.check_cancelled()
        return proposal

    def call(self, proposal: ProposedCall, is_approved: bool) -> ActionResult:
        async def ask(question: str) -> bool | None:
            return True if is_approved and question == proposal.question else None

        async def call() -> ToolResult:
            return await self.kernel.call_tool(
                proposal.tool, proposal.arguments, caller=self.caller, ask=ask
            )

        return to_action_result(trio.from_thread.run(call))

    def say(self, text: str) -> None:
        if self.on_say:
            trio.from_thread.run_sync(self.on_say, self.run.plugin, text)

    def save(self, run: FlowRun) -> None:
        self.store.save(run)
        if run.status == "interrupted" and not run.progress.effect:
            trio.from_thread.check_cancelled()

    def _propose(self, tool: str, arguments: Mapping[str, Any]) -> ProposedCall:
        # Looked up for each call: a reload may have taken the plugin away, or its power.
        member = self.kernel.plugins.get(self.run.plugin)
        if not member or member.identity != self.run.root:
            raise NodeError(f"the plugin {self.run.plugin} is no longer loaded")
        return propose(self.kernel, member, tool, arguments)
