"""What the parts of the loop share in one run: its log, its counts and its way to the model."""

from collections.abc import Callable

from attrs import define, field

from supervisor.agent import records
from supervisor.agent.arguments import SchemaChecker
from supervisor.agent.models.interface import ModelReply, ModelRequest, OnText
from supervisor.agent.models.retry import RetryingModel
from supervisor.agent.session import AgentSession
from supervisor.agent.setup import AgentSetup, call_seam
from supervisor.agent.utf8 import replace_surrogates
from supervisor.agent.values import LOOP_SOURCE, AgentEvent, AgentEventKind, RunError
from supervisor.extproto.messages import Step
from supervisor.extproto.values import Trace, Usage


@define
class RunState:
    setup: AgentSetup
    session: AgentSession
    on_event: Callable[[AgentEvent], None]
    checker: SchemaChecker
    parent: "RunState | None" = None
    accepts_unknown: bool = False
    turns: int = 0
    bookkeeping_turns: int = 0
    calls: int = 0
    usage: Usage = field(factory=Usage)
    traces: list[Trace] = field(factory=list)
    notes: list[tuple[str, str]] = field(factory=list)
    # The one that answered last.
    model: str = ""
    # What is to end the run once the calls in flight have.
    fault: RunError | None = None

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @property
    def calls_left(self) -> int:
        return self.setup.seams.limits.max_tool_calls - self.calls

    def step(self) -> Step:
        model = self.model or self.setup.seams.model.name
        return Step(self.turns, self.bookkeeping_turns, model, self.usage)

    def emit(
        self,
        kind: AgentEventKind,
        text: str = "",
        source: str = "",
        call: str = "",
        is_error: bool = False,
    ) -> None:
        self.on_event(AgentEvent(kind, text, source, call, is_error, self.depth, self.usage))

    def note(self, text: str, source: str = LOOP_SOURCE) -> None:
        """For the person."""
        self.notes.append((source, text))
        self.emit("note", text, source)

    async def is_exhausted(self) -> bool:
        budget = self.setup.seams.budget
        return bool(budget and await call_seam("budget", budget, self.usage))

    async def complete(self, request: ModelRequest, on_text: OnText) -> ModelReply:
        """Raises ModelError."""
        seams = self.setup.seams
        models = RetryingModel([seams.model, *self.setup.fallbacks], seams.retry, self.note)
        reply = await models.complete(request, on_text)
        self._charge(records.Spent(reply.usage, reply.model or seams.model.name))
        return reply

    async def ask_aside(self, aside: records.Aside) -> tuple[str, Usage]:
        """A request with no tools, which is no part of the history. Raises ModelError."""
        self.session.write(aside)
        request = ModelRequest(aside.system, aside.messages, max_tokens=aside.max_tokens)
        reply = await self.complete(request, lambda text: None)
        return replace_surrogates(reply.message.text), reply.usage

    def _charge(self, spent: records.Spent) -> None:
        """At once, so that it counts however a child ends."""
        self.usage += spent.usage
        if self.parent:
            self.parent._charge(spent)
        self.session.write(spent)
