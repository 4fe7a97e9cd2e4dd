"""What a flow's node works with: the run's values, the person and the model, each within limits.

MAX_SAID and MAX_MODEL_CALLS hold between two pauses. The other limits bound what the model is
sent. Sizes are in characters.
"""

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

from msgspec import Struct

from supervisor.agent.flows.prompts import build_request, parse_answer
from supervisor.agent.flows.record import ActionResult, FlowProgress, FlowRun
from supervisor.agent.flows.scope import MAX_DEPTH, MAX_SIZE, NODE_WORK, FlowScope, within_limits
from supervisor.agent.flows.values import FlowStatus
from supervisor.agent.models.interface import ModelError, ModelRequest
from supervisor.bundle.limits import WorkBudget
from supervisor.extproto.values import Message, Role

MAX_SAID = 256 * 1024
MAX_MODEL_CALLS = 50
MAX_TRANSCRIPT = 64 * 1024
MAX_INSTRUCTIONS = 64 * 1024
MAX_MESSAGES = 40

TOO_LARGE = f"would pass {MAX_SIZE:,} characters or {MAX_DEPTH} levels"

Node: TypeAlias = Mapping[str, Any]
Transition: TypeAlias = Mapping[str, Any] | str


class Pause(Struct, frozen=True):
    """What a node returns to wait for a person. The node runs again when they have answered."""

    status: FlowStatus
    question: str = ""


class NodeError(Exception):
    """A node cannot do its work. The flow's own handling of errors takes over."""


class RecoverableToolError(NodeError):
    """A tool returned an error, and might succeed with other arguments."""


class NoModelError(Exception):
    """A node needs a model, and there is none. The run can be resumed at that node with one."""


class ProposedCall(Struct, frozen=True):
    """A tool call that an action node is about to make.

    tool: the name under which the kernel offers the tool.
    question: what the person is asked, if the call has to be approved.
    needs_approval: whether the user's policy demands that approval.
    """

    tool: str
    arguments: Mapping[str, Any]
    question: str
    needs_approval: bool


class FlowRuntime(Protocol):
    """Everything outside a run that the run can touch. Every method blocks."""

    @property
    def has_model(self) -> bool: ...

    def complete(self, request: ModelRequest) -> Message:
        """Ask the model. Raises `ModelError`."""

    def propose(self, tool: str, arguments: Mapping[str, Any]) -> ProposedCall:
        """Find the tool that the flow names, and check that it may call it. Raises `NodeError`."""

    def call(self, proposal: ProposedCall, is_approved: bool) -> ActionResult: ...

    def say(self, text: str) -> None: ...

    def save(self, run: FlowRun) -> None: ...


class NodeContext:
    """What every node is given. One context lasts from one pause of the run to the next.

    approved_digest: the digest of the call that the person has just approved.
    said: all that the flow has said since the last pause.
    budget: the work that is left for the current visit to a node.
    """

    def __init__(
        self, run: FlowRun, runtime: FlowRuntime, request_context: Mapping[str, Any]
    ) -> None:
        self.run, self.runtime, self._request_context = run, runtime, request_context
        self.approved_digest = ""
        self.said: list[str] = []
        self.budget = WorkBudget(NODE_WORK)
        self._model_calls = 0

    @property
    def progress(self) -> FlowProgress:
        return self.run.progress

    @property
    def scope(self) -> FlowScope:
        progress = self.progress
        roots = {"input": progress.input, "state": progress.state, "results": progress.results}
        return FlowScope({**roots, "requestContext": self._request_context}, self.budget)

    def receive_message(self, message: str) -> None:
        self.progress.message = message
        self._add_to_transcript("user", message)

    def consume_message(self) -> str | None:
        """Take the person's message, if there is one, so that no later node reads it."""
        message, self.progress.message = self.progress.message, None
        return message

    def say(self, text: str, *, force: bool = False) -> None:
        """Say a text to the person. `force` skips the limit, for plugsup's own error messages."""
        if not force and len(text) + sum(map(len, self.said)) > MAX_SAID:
            raise NodeError(f"the flow would say over {MAX_SAID:,} characters without waiting")
        if text.strip():
            self.said.append(text)
            self._add_to_transcript("assistant", text[:MAX_TRANSCRIPT])
            self.runtime.say(text)

    def update(self, **changes: Mapping[str, Any]) -> None:
        """Replace any of `state`, `results` and `collected`, unless together they grow too big."""
        names = ("state", "results", "collected")
        if not within_limits([changes.get(name, getattr(self.progress, name)) for name in names]):
            raise NodeError(f"the run's values {TOO_LARGE}")
        for name, value in changes.items():
            setattr(self.progress, name, value)

    def set_result(self, node: Node, result: object) -> None:
        self.update(results={**self.progress.results, node["id"]: result})

    def ask_model(self, task: str, node: Node, schema: Mapping[str, Any] | None = None) -> Any:
        """The model's text or, with a schema, its structured answer, which may be `MISSING`."""
        self.reserve_model_call()
        instructions = self.scope.render(node.get("instructions", ""))
        if len(instructions) > MAX_INSTRUCTIONS:
            raise NodeError(f"its instructions pass {MAX_INSTRUCTIONS:,} characters")
        reply = self.complete(build_request(task, instructions, self.progress.transcript, schema))
        return reply.text if schema is None else parse_answer(reply, schema)

    def reserve_model_call(self) -> None:
        """Count a call of `complete`, or raise. Do this before the work of building a request."""
        if not self.runtime.has_model:
            raise NoModelError
        if self._model_calls >= MAX_MODEL_CALLS:
            raise NodeError(f"the flow has asked the model {MAX_MODEL_CALLS} times without waiting")
        self._model_calls += 1

    def complete(self, request: ModelRequest) -> Message:
        try:
            return self.runtime.complete(request)
        except ModelError as error:
            raise NodeError(str(error)) from None

    def _add_to_transcript(self, role: Role, text: str) -> None:
        lines = self.progress.transcript
        lines.append((role, text))
        while len(lines) > MAX_MESSAGES or sum(len(line) for _, line in lines) > MAX_TRANSCRIPT:
            del lines[0]
