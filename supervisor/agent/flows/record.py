"""A flow's run as it is stored. The field names are the file format."""

from typing import Any, Literal

from attrs import fields_dict
from msgspec import Struct

from supervisor.agent.flows.values import FlowStatus, FlowTurn
from supervisor.extproto.values import Role

VERSION = 1


class ActionResult(Struct, frozen=True):
    """How an action node's tool call went. `value` is the result, or the text of the error.

    It is stored as "unknown" before the call is made, so that a resume never repeats the call.
    """

    outcome: Literal["unknown", "ok", "recoverable", "failed"]
    value: Any = None


class FlowProgress(Struct):
    """The working state of a run, which is dropped when the run finishes.

    node: the id of the current node.
    input, state, results: the values that the flow's expressions see.
    collected, turns: for each collect node, its fields so far and how many messages it has read.
    message: the person's latest message, until a node consumes it.
    effect: the result of the call that the current visit to `node` has made.
    proposal: the digest of the call that waits for approval.
    edges: the edges taken since the last pause, as pairs of node positions.
    latest_collect: the last collect node visited since the last wait for a message.
    has_looped: a loop was already broken by a jump to the error handler, since the last pause.
    is_failing: a node has failed, so `node` is the error handler and the last to run.
    """

    node: str = ""
    input: dict[str, Any] = {}
    state: dict[str, Any] = {}
    results: dict[str, Any] = {}
    collected: dict[str, dict[str, Any]] = {}
    turns: dict[str, int] = {}
    transcript: list[tuple[Role, str]] = []
    message: str | None = None
    effect: ActionResult | None = None
    proposal: str = ""
    edges: list[tuple[int, int]] = []
    latest_collect: str = ""
    has_looped: bool = False
    is_failing: bool = False


class FlowRun(Struct):
    """One run of a flow. It resumes only with the same `plugin`, `root` folder and `digest`.

    The fields from `status` on are those of `FlowTurn`. The status is "interrupted" while the run
    is under way, since that is what a kill should leave on disk.
    """

    version: int
    id: str
    flow: str
    plugin: str
    root: str
    digest: str
    workspace: str | None
    progress: FlowProgress
    status: FlowStatus = "interrupted"
    question: str = ""
    choices: tuple[dict[str, Any], ...] = ()
    reason: str = ""
    agent: str = ""
    outcome: Literal["", "passed", "failed-verification"] = ""
    gates: tuple[dict[str, Any], ...] = ()
    error: str = ""

    def as_turn(self, *said: str) -> FlowTurn:
        shared = fields_dict(FlowTurn).keys() - {"said"}
        return FlowTurn(said=said, **{name: getattr(self, name) for name in shared})
