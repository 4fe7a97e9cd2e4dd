"""The loop's part in every tool call of its run, nested calls included.

The kernel's dispatch calls back into the loop at fixed steps (`LoopCallbacks`): `admit` before the
gates, `execute` around the tool itself, `shorten` on the result, and `finish_trace` at the end.
A call is *nested* if an extension made it and not the model; its `chain` is then not empty.
"""

import hashlib
from typing import Any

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

IDEMPOTENCY_KEY, ENV_KEY = "dev.plugsup/idempotency_key", "dev.plugsup/env"
# Refused nested calls use up no budget, so only this many of them are traced.
MAX_NESTED_REFUSALS = 16


@frozen
class SessionView:
    """A read-only snapshot of a run's session, for the host's own extensions."""

    id: str
    goal: str
    messages: tuple[Message, ...]


class LoopCallHandler:
    """The `LoopCallbacks` of one run: it checks, counts and logs each call.

    The host's own extensions have this object as `run.agent`, for `session` and `fork`.

    is_wrapping_up: the run has reached a limit, and makes no more calls.
    malformed: by call id, why the model's arguments could not be decoded.
    _late_refusals: by call id, why a call was refused after it had been admitted.
    _serving: by call id, the extension that is serving one of the model's calls.
    """

    def __init__(self, state: RunState, children: ChildRuns) -> None:
        self._state, self.children = state, children
        self._services = LoopServices(state, children)
        self.is_wrapping_up = False
        self.malformed: dict[str, str] = {}
        self._late_refusals: dict[str, str] = {}
        self._idempotency_keys: dict[str, str] = {}
        self._serving: dict[str, str] = {}
        self._nested_refusals = 0

    @property
    def session(self) -> SessionView:
        session = self._state.session
        return SessionView(session.id, session.goal, tuple(session.messages))

    async def fork(self, task: str, agent: str = "") -> Result:
        """Run a child of this agent, or the delegate `agent`, to its end."""
        return await self.children.fork_for_host(task, agent)

    def closed_reason(self) -> str:
        """Why the run makes no more calls, or "" if it still does."""
        if self._state.calls_left <= 0:
            return "the run has used all of its tool calls"
        return "the run is ending, and takes no more calls" if self.is_wrapping_up else ""

    async def admit(self, call: Call, offered: RegisteredTool) -> Call | str:
        """Check the limits, the arguments and the policy. Returns the call, or why it's refused."""
        if reason := self.closed_reason() or self.malformed.get(call.id):
            return reason
        try:
            arguments = msgspec.json.decode(call.arguments)
            if offered.normalise:
                arguments = offered.normalise(arguments)
                call = replace(call, arguments=Raw(msgspec.json.encode(arguments)))
            schema = offered.tool.definition.get("inputSchema")
        except Exception as error:
            # Those two are expected, for valid JSON that Python refuses, such as 1e999.
            if not isinstance(error, ValueError | RecursionError):
                self._state.setup.kernel.report_bug(f"preparing a call of {call.tool}", error)
            return f"its arguments could not be prepared: {error!r}"
        if reason := await self._state.checker.check(schema, arguments):
            return reason
        if (policy := self._state.seams.policy) and not offered.is_self_gated:
            try:
                # With None, the policy says whether the tool is hidden altogether.
                for shown in (None, arguments):
                    if reason := await call_seam("policy", policy, offered.tool, shown):
                        return str(reason).rstrip(".")
            except RunError as error:
                self._state.note(str(error))
                return "the policy failed"
        return call

    async def execute(self, call: Call, offered: RegisteredTool) -> ToolResult:
        """Count the call and make it. Events are sent here for nested calls only."""
        state = self._state
        if reason := self.closed_reason():  # Other calls may have been made since `admit`.
            self._late_refusals[call.id] = reason
            return refusal(call.tool, reason)
        state.calls += 1
        invocation = state.session.invocation_of(call)
        call = self._with_meta(call, invocation)
        if call.chain:
            state.emit("call", bytes(call.arguments).decode(), source=call.tool, call=call.id)
        try:
            result = await self._invoke_logged(call, offered, invocation)
        except OSError as error:  # Raised from a nested call, it would not end the run.
            state.error = RunError(str(error))
            return ToolResult.lost("The run's log cannot be written.")
        if call.chain:
            text = self.shorten(result).text
            state.emit("result", text, source=call.tool, call=call.id, is_error=result.is_error)
        return result

    def is_parked(self, call: Call) -> bool:
        """Whether the call, or its child run, waits for the person."""
        return call.id == self._services.parking_call or call.id in self.children.suspended

    def shorten(self, result: ToolResult) -> ToolResult:
        return results.shorten(result, self._state.seams.limits.max_tool_result_len)

    def finish_trace(self, call: Call, trace: Trace) -> Trace:
        """Complete a call's trace. A nested call's is also kept here; the batch keeps the rest."""
        if reason := self._late_refusals.pop(call.id, ""):
            trace = evolve(trace, allowed=False, reason=reason)
        trace = evolve(trace, idempotency_key=self._idempotency_keys.pop(call.id, ""))
        self.children.release(call)
        if call.chain and not trace.allowed:
            self._nested_refusals += 1
        if call.chain and (trace.allowed or self._nested_refusals <= MAX_NESTED_REFUSALS):
            self._state.traces.append(trace)
        return trace

    async def serve(
        self, service: Method[Any, Any], asked: Any, plugin: str, call: Call | None
    ) -> object:
        return await self._services.serve(asked, plugin, call)

    def _with_meta(self, call: Call, invocation: str) -> Call:
        """The call with the `env` seam, and a durable run's idempotency key, in its `_meta`."""
        meta = dict(call.meta)
        if env := dict(self._state.seams.env):
            meta[ENV_KEY] = Raw(msgspec.json.encode(env))
        if session_id := self._state.session.id:
            key = self._idempotency_keys[call.id] = idempotency_key(session_id, invocation)
            meta[IDEMPOTENCY_KEY] = Raw(msgspec.json.encode(key))
        return replace(call, meta=meta)

    async def _invoke_logged(self, call: Call, tool: RegisteredTool, invocation: str) -> ToolResult:
        """Invoke the tool between the records that a resume relies on (resume.py)."""
        session = self._state.session
        # An extension that makes a nested call has had an effect, in whichever call it is serving.
        for id, extension in self._serving.items():
            if extension in call.chain and not session.open_calls[id].has_acted:
                session.write(records.CallActed(session.open_calls[id].invocation))
        session.write(records.CallStarted(invocation, call.tool))
        outcome: records.CallOutcome = "cancelled"
        try:
            if not call.chain and tool.extension:
                self._serving[call.id] = tool.extension
            await session.journal.sync()
            result = await tool.invoke(call)
            outcome = "error" if result.is_error else "ok"
            return result
        finally:
            self._serving.pop(call.id, None)
            if call.id not in self.children.suspended:
                session.write(records.CallEnded(invocation, outcome))


def idempotency_key(session_id: str, invocation: str) -> str:
    """A key that is the same whenever this call of this run is made, and differs for any other."""
    return hashlib.sha256(f"{session_id}/{invocation}".encode()).hexdigest()[:32]
