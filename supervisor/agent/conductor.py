"""The loop's say in each call of its run, nested ones included, and its services to extensions."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from attrs import evolve, frozen
from msgspec import Raw
from msgspec.structs import replace

from supervisor.agent import records, results
from supervisor.agent.compaction import BYTES_A_TOKEN, tokens_of
from supervisor.agent.models.seam import ModelError
from supervisor.agent.seams import consult
from supervisor.agent.state import RunState
from supervisor.agent.values import Question, Result, RunError
from supervisor.ipc import INTERNAL_ERROR, INVALID_PARAMS, INVALID_REQUEST, Error
from supervisor.kernel import Call, ToolResult
from supervisor.kernel.dispatch import refusal
from supervisor.kernel.registry import Offered
from supervisor.points import requests as r
from supervisor.points.messages import Nothing
from supervisor.points.table import Method
from supervisor.points.values import Message, Trace

if TYPE_CHECKING:
    from supervisor.agent.children import Children

KEY, ENV = "dev.plugsup/idempotency_key", "dev.plugsup/env"
MAX_PAGE_BYTES = 1024 * 1024
MAX_TEXT_BYTES = 64 * 1024
MAX_ASIDE_TOKENS = 16_384
# What a plugin has written to the log: in one request, and requests for each turn and call so far.
MAX_REQUEST_BYTES = 1024 * 1024
REQUESTS_A_STEP = 16
# They use up no budget.
MAX_NESTED_REFUSALS = 16


@frozen
class SessionView:
    id: str
    goal: str
    messages: tuple[Message, ...]


class Conductor:
    """The host's own extensions have it as `run.agent`, for `session` and `fork`."""

    def __init__(self, state: RunState, children: "Children") -> None:
        self._state, self._children = state, children
        self.calls_left = state.setup.seams.limits.max_tool_calls
        self.is_wrapping_up = False
        # By call: why its arguments are none, and why it was refused at the last moment.
        self.malformed: dict[str, str] = {}
        self._late: dict[str, str] = {}
        self._asker: str | None = None
        self._keys: dict[str, str] = {}
        # The extensions, by the model's calls that they are working on.
        self._serving: dict[str, str] = {}
        self._requests: Counter[str] = Counter()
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
        if self.calls_left <= 0:
            return "the run has used all of its tool calls"
        return "the run is ending, and takes no more calls" if self.is_wrapping_up else ""

    async def admit(self, call: Call, offered: Offered) -> Call | str:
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
                    if why := await consult("policy", policy, offered.tool, shown):
                        return str(why).rstrip(".")
            except RunError as fault:
                self._state.note(str(fault))
                return "the policy failed"
        return call

    async def execute(self, call: Call, offered: Offered) -> ToolResult:
        # Other calls may have been made since it was admitted.
        if why := self.closed():
            self._late[call.id] = why
            return refusal(call.tool, why)
        self.calls_left -= 1
        state, session = self._state, self._state.session
        invocation = self.invocation(call)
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

    def invocation(self, call: Call) -> str:
        session = self._state.session
        return f"{session.runs}-{call.id}" if call.chain else session.open[call.id].invocation

    def is_parked(self, call: Call) -> bool:
        return call.id == self._asker or call.id in self._children.suspended

    def shorten(self, result: ToolResult) -> ToolResult:
        return results.shorten(result, self._state.setup.seams.limits.max_tool_result_len)

    def note(self, call: Call, trace: Trace) -> Trace:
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
        session = self._state.session
        try:
            match asked:
                case r.LogRange():
                    return _page(session.messages, asked)
                case _ if why := self._excess(asked, plugin):
                    return Error(INVALID_REQUEST, why)
                case r.Prompt() | r.Fork() if await self._is_spent():
                    return Error(INVALID_REQUEST, "the run's budget is exhausted")
                case r.Prompt():
                    most = min(max(asked.max_tokens, 1), MAX_ASIDE_TOKENS)
                    aside = records.Aside(plugin, asked.system, asked.messages, most)
                    return r.Completion(*await self._state.ask_aside(aside))
                case r.Fork() if call:
                    return await self._children.serve(asked, call, self.invocation(call))
                case r.Parking() if call:
                    return self._park(asked, call)
                case r.Revision() if not asked.goal.strip():
                    return Error(INVALID_PARAMS, "the goal is blank")
                case r.Revision() if asked.goal != session.goal:
                    session.write(records.Revised(asked.goal, asked.reason, plugin))
                    self._state.note(f"the goal is now: {asked.goal}", plugin)
        except (ModelError, RunError) as fault:
            return Error(INTERNAL_ERROR, str(fault))
        return Nothing()

    async def _is_spent(self) -> bool:
        """A child may finish beyond its root's budget, but begins no further work."""
        return await self._state.is_exhausted() or await self._state.root.is_exhausted()

    def _excess(self, asked: object, plugin: str) -> str:
        """Why a request is too much for the log, if it is."""
        most = MAX_REQUEST_BYTES if isinstance(asked, r.Prompt | r.Fork) else MAX_TEXT_BYTES
        if len(records.encode(asked)) > most:
            return f"it is over {most} bytes"
        calls = self._state.setup.seams.limits.max_tool_calls - self.calls_left
        if self._requests[plugin] >= REQUESTS_A_STEP * (1 + self._state.turns + calls):
            return f"it has asked too often: over {REQUESTS_A_STEP} times for each turn and call"
        self._requests[plugin] += 1
        return ""

    def _park(self, asked: r.Parking, call: Call) -> Nothing | Error:
        if not asked.question.strip():
            return Error(INVALID_PARAMS, "the question is blank")
        if self._state.session.question:
            return Error(INVALID_REQUEST, "another question is waiting. Ask after its answer")
        question = Question(asked.question, asked.options, asked.multi)
        self._state.session.write(records.Parked(question))
        self._asker = call.id
        return Nothing()


def idempotency_key(session_id: str, invocation: str) -> str:
    return hashlib.sha256(f"{session_id}/{invocation}".encode()).hexdigest()[:32]


def _page(messages: Sequence[Message], asked: r.LogRange) -> r.LogPage:
    total = len(messages)
    start = max(total + asked.offset, 0) if asked.offset < 0 else min(asked.offset, total)
    page: list[Message] = []
    size = 0
    for message in messages[start : start + max(asked.limit, 0)]:
        size += tokens_of(message) * BYTES_A_TOKEN + sum(len(each.data) for each in message.images)
        if page and size > MAX_PAGE_BYTES:
            break
        page.append(message)
    return r.LogPage(tuple(page), start, total)
