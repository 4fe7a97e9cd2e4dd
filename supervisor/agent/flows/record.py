"""A run, as it is stored."""

from typing import Any, Literal

from attrs import fields
from msgspec import Struct

from supervisor.agent.flows.values import FlowStatus, FlowTurn
from supervisor.extproto.values import Role

VERSION = 1


class ActionResult(Struct, frozen=True):
    """The journal's entry for an action. It is written as "unknown" before the call is made."""

    outcome: Literal["unknown", "ok", "recoverable", "failed"]
    # The result, or the error's text.
    value: Any = None


class FlowProgress(Struct):
    """What only an unfinished run needs."""

    node: str = ""
    input: dict[str, Any] = {}
    state: dict[str, Any] = {}
    results: dict[str, Any] = {}
    # By collect node: its values so far, and the messages that it has taken.
    collected: dict[str, dict[str, Any]] = {}
    turns: dict[str, int] = {}
    transcript: list[tuple[Role, str]] = []
    # The message that no node has consumed yet.
    message: str | None = None
    # These two are of the present visit to `node`: its call, and a digest of one to be approved.
    effect: ActionResult | None = None
    proposal: str = ""
    # Since the last wait: the edges taken, by the nodes' positions, and the latest collect.
    edges: list[tuple[int, int]] = []
    latest_collect: str = ""
    has_looped: bool = False
    # Whether `node` is the last to run, after a failure.
    is_failing: bool = False


class FlowRun(Struct):
    version: int
    id: str
    flow: str
    plugin: str
    root: str
    digest: str
    workspace: str | None
    progress: FlowProgress
    # What is on disk while the run is under way is what a kill leaves behind.
    status: FlowStatus = "interrupted"
    question: str = ""
    choices: tuple[dict[str, Any], ...] = ()
    reason: str = ""
    agent: str = ""
    outcome: Literal["", "passed", "failed-verification"] = ""
    gates: tuple[dict[str, Any], ...] = ()
    error: str = ""

    def as_turn(self, *said: str) -> FlowTurn:
        shown = (each.name for each in fields(FlowTurn) if each.name != "said")
        return FlowTurn(said=said, **{name: getattr(self, name) for name in shown})
