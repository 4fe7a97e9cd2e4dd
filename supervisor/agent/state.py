"""What the parts of the loop share during one run: its session, its counters and its model."""

from collections.abc import Callable
from typing import Any

from supervisor.agent import records
from supervisor.agent.arguments import SchemaChecker
from supervisor.agent.models.interface import ModelReply, ModelRequest, OnText
from supervisor.agent.models.retry import RetryingModel
from supervisor.agent.session import AgentSession
from supervisor.agent.setup import AgentSetup, call_seam
from supervisor.agent.utf8 import replace_surrogates
from supervisor.agent.values import LOOP_SOURCE, AgentEvent, EventKind, RunError
from supervisor.extproto.messages import Step
from supervisor.extproto.requests import Completion
from supervisor.extproto.values import Trace, Usage


class RunState:
    """The state of a run in this process. Unlike its `session`, it starts afresh on a resume.

    parent: the run that forked this one, if any.
    accepts_unknown: a resume may go on past calls whose outcome is unknown.
    model_name: the model that answered the last turn.
    error: a failure that will end the run, once the calls in flight have ended.
    """

    def __init__(
        self,
        setup: AgentSetup,
        session: AgentSession,
        on_event: Callable[[AgentEvent], None],
        checker: SchemaChecker,
        parent: "RunState | None" = None,
    ) -> None:
        self.setup, self.seams, self.session = setup, setup.seams, session
        self.on_event, self.checker, self.parent = on_event, checker, parent
        self.accepts_unknown: bool = parent is not None and parent.accepts_unknown
        self.depth: int = parent.depth + 1 if parent else 0
        self.turns = self.bookkeeping_turns = self.calls = 0
        self.usage = Usage()
        self.traces: list[Trace] = []
        self.notes: list[tuple[str, str]] = []
        self.model_name = ""
        self.error: RunError | None = None

    @property
    def calls_left(self) -> int:
        return self.seams.limits.max_tool_calls - self.calls

    def step(self) -> Step:
        """Where the run stands, as extensions are told."""
        model = self.model_name or self.seams.model.name
        return Step(self.turns, self.bookkeeping_turns, model, self.usage)

    def emit(self, kind: EventKind, text: str = "", **fields: Any) -> None:
        """Send an `AgentEvent` with these fields to the listener."""
        self.on_event(AgentEvent(kind, text, **fields, depth=self.depth, usage=self.usage))

    def note(self, text: str, source: str = LOOP_SOURCE) -> None:
        """Tell the person something. The model does not see it."""
        self.notes.append((source, text))
        self.emit("note", text, source=source)

    async def is_over_budget(self) -> bool:
        budget = self.seams.budget
        return bool(budget and await call_seam("budget", budget, self.usage))

    async def complete(self, request: ModelRequest, on_text: OnText) -> ModelReply:
        """Ask the model, with retries and fallbacks, and charge the usage. Raises ModelError."""
        model = RetryingModel(self.setup.models, self.seams.retry, self.note)
        reply = await model.complete(request, on_text)
        self._charge(records.TokensSpent(reply.usage, reply.model or model.name))
        return reply

    async def side_request(self, record: records.SideRequest) -> Completion:
        """Log and make a request that has no tools and is not in the history. Raises ModelError."""
        self.session.write(record)
        request = ModelRequest(record.system, record.messages, max_tokens=record.max_tokens)
        reply = await self.complete(request, lambda text: None)
        return Completion(replace_surrogates(reply.message.text), reply.usage)

    def _charge(self, spent: records.TokensSpent) -> None:
        """Charge this run and its ancestors at once, so that it counts however a child ends."""
        self.usage += spent.usage
        if self.parent:
            self.parent._charge(spent)
        self.session.write(spent)
