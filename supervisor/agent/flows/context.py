"""What a node has to work with: the run's values, the person and the model, each within bounds."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

from attrs import define, field, frozen

from supervisor.agent.flows.prompts import build_request, parse_answer
from supervisor.agent.flows.record import ActionResult, FlowProgress, FlowRun
from supervisor.agent.flows.scope import MAX_DEPTH, MAX_SIZE, NODE_WORK, FlowScope, within_limits
from supervisor.agent.flows.values import FlowStatus
from supervisor.agent.models.interface import ModelError, ModelRequest
from supervisor.bundle.limits import WorkBudget
from supervisor.extproto.values import Message, Role

# Between two waits.
MAX_SAID = 256 * 1024
MAX_MODEL_CALLS = 50
# In characters, as the model sees them.
MAX_TRANSCRIPT = 64 * 1024
MAX_INSTRUCTIONS = 64 * 1024
MAX_MESSAGES = 40

TOO_LARGE = f"would pass {MAX_SIZE:,} characters or {MAX_DEPTH} levels"

Node: TypeAlias = Mapping[str, Any]
Transition: TypeAlias = Mapping[str, Any] | str


@frozen
class Pause:
    """A node's wish to be run again after a person has answered."""

    status: FlowStatus
    question: str = ""


class NodeError(Exception):
    """A node cannot do its work. The flow's own handling of failures takes over."""


class RecoverableToolError(NodeError):
    """A tool said no, and other values might please it."""


class NoModelError(Exception):
    """The run stays where it is, to be resumed with one."""


@frozen
class ProposedCall:
    """A call that a flow may make, under the tool's offered name."""

    tool: str
    arguments: Mapping[str, Any]
    question: str
    # Whether the user's policy wants a yes for it.
    asks: bool


class FlowRuntime(Protocol):
    """All that a run touches. Every method blocks."""

    @property
    def has_model(self) -> bool: ...

    def complete(self, request: ModelRequest) -> Message:
        """Raises `ModelError`."""

    def propose(self, tool: str, arguments: Mapping[str, Any]) -> ProposedCall:
        """Raises `NodeError`."""

    def call(self, proposal: ProposedCall, is_approved: bool) -> ActionResult: ...

    def say(self, text: str) -> None: ...

    def save(self, run: FlowRun) -> None: ...


@define
class NodeContext:
    """It lasts from one wait to the next."""

    run: FlowRun
    world: FlowRuntime
    context: Mapping[str, Any]
    # The digest of the call that the person has just approved.
    approval: str = ""
    said: list[str] = field(factory=list)
    budget: WorkBudget = field(factory=lambda: WorkBudget(NODE_WORK))
    model_calls: int = 0

    @property
    def progress(self) -> FlowProgress:
        return self.run.progress

    @property
    def scope(self) -> FlowScope:
        now = self.progress
        roots = {"input": now.input, "state": now.state, "results": now.results}
        return FlowScope({**roots, "requestContext": self.context}, self.budget)

    def hear(self, message: str) -> None:
        self.progress.message = message
        self._note("user", message)

    def consume(self) -> str | None:
        message, self.progress.message = self.progress.message, None
        return message

    def say(self, text: str, *, is_ours: bool = False) -> None:
        if not is_ours and len(text) + sum(map(len, self.said)) > MAX_SAID:
            raise NodeError(f"the flow would say over {MAX_SAID:,} characters without waiting")
        if text.strip():
            self.said.append(text)
            self._note("assistant", text[:MAX_TRANSCRIPT])
            self.world.say(text)

    def keep(self, **values: Mapping[str, Any]) -> None:
        """Replace any of `state`, `results` and `collected`, if the run stays small enough."""
        kept = ("state", "results", "collected")
        if not within_limits([values.get(name, getattr(self.progress, name)) for name in kept]):
            raise NodeError(f"the run's values {TOO_LARGE}")
        for name, value in values.items():
            setattr(self.progress, name, value)

    def record(self, node: Node, result: object) -> None:
        self.keep(results={**self.progress.results, node["id"]: result})

    def consult(self, task: str, node: Node, schema: Mapping[str, Any] | None = None) -> Any:
        """The model's text, or with a schema its answer, which may be `MISSING`."""
        self.claim_model()
        instructions = self.scope.render(node.get("instructions", ""))
        if len(instructions) > MAX_INSTRUCTIONS:
            raise NodeError(f"its instructions pass {MAX_INSTRUCTIONS:,} characters")
        reply = self.complete(build_request(task, instructions, self.progress.transcript, schema))
        return reply.text if schema is None else parse_answer(reply, schema)

    def claim_model(self) -> None:
        """Comes before `complete`, and before the work of making its request."""
        if not self.world.has_model:
            raise NoModelError
        if self.model_calls >= MAX_MODEL_CALLS:
            raise NodeError(f"the flow has asked the model {MAX_MODEL_CALLS} times without waiting")
        self.model_calls += 1

    def complete(self, request: ModelRequest) -> Message:
        try:
            return self.world.complete(request)
        except ModelError as fault:
            raise NodeError(str(fault)) from None

    def _note(self, role: Role, text: str) -> None:
        lines = self.progress.transcript
        lines.append((role, text))
        while len(lines) > MAX_MESSAGES or sum(len(each) for _, each in lines) > MAX_TRANSCRIPT:
            del lines[0]
