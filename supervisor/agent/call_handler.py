"""The loop's say in each call of its run, nested ones included."""

import hashlib
from typing import Any, Literal

import msgspec
from attrs import evolve, frozen
from msgspec import Raw
from msgspec.structs import replace

from supervisor.agent import records, results
from supervisor.agent.child_runs import ChildRuns
from supervisor.agent.services import LoopServices
from supervisor.agent.setup import call_seam
from supervisor.agent.state import RunState
from supervisor.agent.values import Result, RunError
from supervisor.extproto.methods import Method
from supervisor.extproto.values import Message, Trace
from supervisor.kernel import Call, ToolResult
from supervisor.kernel.model.calls import refusal
from supervisor.kernel.runs.registry import RegisteredTool

KEY, ENV = "dev.plugsup/idempotency_key", "dev.plugsup/env"
# They use up no budget.
MAX_NESTED_REFUSALS = 16


@frozen
class SessionView:
    id: str
    goal: str
    messages: tuple[Message, ...]


class LoopCallHandler:
    """The host's own extensions have it as `run.agent`, for `session` and `fork`."""

    def __init__(self, state: RunState, children: ChildRuns) -> None:
        self._state, self._children = state, children
        self._services = LoopServices(state, children)
        self.is_wrapping_up = False
        # By call: why its arguments are none, and why it was refused at the last moment.
        self.malformed: dict[str, str] = {}
        self._late: dict[str, str] = {}
        self._keys: dict[str, str] = {}
        # The extensions, by the model's calls that they are working on.
        self._serving: dict[str, str] = {}
        self._nested_refusals = 0

    @property
    def session(self) -> SessionView:
        session = self._state.session
        return SessionView(session.id, session.goal, tuple(session.messages))

    async def fork(self, task: str, agent: str = "") -> Result:
        """Run a child, or a delegate, to its end."""
        return await self._children.fork(task, agent)

    def closed(self) -> str:
        """Why no call is made now, if none is."""
        if self._state.calls_left <= 0:
            return "the run has used all of its tool calls"
        return "the run is ending, and takes no more calls" if self.is_wrapping_up else ""

    async def admit(self, call: Call, offered: RegisteredTool) -> Call | str:
        if why := self.closed() or self.malformed.get(call.id):
            return why
        try:
            arguments = msgspec.json.decode(call.arguments)
            if offered.normalise:
                arguments = offered.normalise(arguments)
                call = replace(call, arguments=Raw(msgspec.json.encode(arguments)))
            schema = offered.tool.definition.get("inputSchema")
        except Exception as fault:
            return f"its arguments could not be prepared: {fault!r}"
        if why := await self._state.checker.objection(schema, arguments):
            return why
        if (policy := self._state.setup.seams.policy) and not offered.is_self_gated:
            try:
                for shown in (None, arguments):
                    if why := await call_seam("policy", policy, offered.tool, shown):
                        return str(why).rstrip(".")
            except RunError as fault:
                self._state.note(str(fault))
                return "the policy failed"
        return call

    async def execute(self, call: Call, offered: RegisteredTool) -> ToolResult:
        # Other calls may have been made since it was admitted.
        if why := self.closed():
            self._late[call.id] = why
            return refusal(call.tool, why)
        state, session = self._state, self._state.session
        state.calls += 1
        invocation = session.invocation_of(call)
        meta: dict[str, object] = {ENV: env} if (env := dict(state.setup.seams.env)) else {}
        if session.id:
            meta[KEY] = self._keys[call.id] = idempotency_key(session.id, invocation)
        added = {name: Raw(msgspec.json.encode(value)) for name, value in meta.items()}
        if call.chain:
            state.emit("call", bytes(call.arguments).decode(), call.tool, call.id)
        outcome: Literal["ok", "error", "cancelled"] = "cancelled"
        try:
            for own in (session.open[id] for id, by in self._serving.items() if by in call.chain):
                if not own.has_acted:
                    session.write(records.Acted(own.invocation))
            session.write(records.Start(invocation, call.tool))
            try:
                if not call.chain and offered.extension:
                    self._serving[call.id] = offered.extension
                await session.journal.sync()
                result = await offered.invoke(replace(call, meta={**call.meta, **added}))
                outcome = "error" if result.is_error else "ok"
            finally:
                self._serving.pop(call.id, None)
                if call.id not in self._children.suspended:
                    session.write(records.Done(invocation, outcome))
        except OSError as fault:  # A nested call has nobody above it who would end the run.
            state.fault = RunError(str(fault))
            return ToolResult.lost("The run's log cannot be written.")
        if call.chain:
            text = self.shorten(result).text
            state.emit("result", text, call.tool, call.id, result.is_error)
        return result

    def is_parked(self, call: Call) -> bool:
        return call.id == self._services.asker or call.id in self._children.suspended

    def shorten(self, result: ToolResult) -> ToolResult:
        return results.shorten(result, self._state.setup.seams.limits.max_tool_result_len)

    def finish_trace(self, call: Call, trace: Trace) -> Trace:
        if why := self._late.pop(call.id, ""):
            trace = evolve(trace, allowed=False, reason=why)
        trace = evolve(trace, idempotency_key=self._keys.pop(call.id, ""))
        self._children.release(call)
        if call.chain:
            self._nested_refusals += not trace.allowed
            if trace.allowed or self._nested_refusals <= MAX_NESTED_REFUSALS:
                self._state.traces.append(trace)
        return trace

    async def serve(
        self, service: Method[Any, Any], asked: Any, plugin: str, call: Call | None
    ) -> object:
        return await self._services.serve(asked, plugin, call)


def idempotency_key(session_id: str, invocation: str) -> str:
    return hashlib.sha256(f"{session_id}/{invocation}".encode()).hexdigest()[:32]
