"""Take a run from one wait to the next: transitions, failures and the loop guard."""

from collections.abc import Callable, Mapping
from typing import Any

from supervisor.agent.flows import gates
from supervisor.agent.flows.collect import collect
from supervisor.agent.flows.context import (
    Node,
    NodeContext,
    NodeError,
    NoModelError,
    Pause,
    RecoverableToolError,
    Transition,
)
from supervisor.agent.flows.nodes import action, decide, reply
from supervisor.agent.flows.record import FlowProgress
from supervisor.agent.flows.scope import NODE_WORK
from supervisor.agent.flows.values import FINISHED, FlowStatus, FlowTurn
from supervisor.bundle.diagnostics import quote
from supervisor.bundle.limits import OverBudget, WorkBudget

MAX_STEPS = 500
APOLOGY = "Sorry, something went wrong."
# The node that handles failures, the agent that takes an escalation, and the end of a failed run.
RESCUE, HUMAN, DEGRADED = "escalate", "human", "error_degraded"

_KINDS: dict[str, Callable[[Node, NodeContext], Transition | Pause]] = {
    "reply": reply,
    "collect": collect,
    "action": action,
    "decide": decide,
}


class FlowWalker:
    """Each private method leaves the run as it is to be saved: at a node, paused or finished."""

    def __init__(self, definition: Mapping[str, Any], stage: NodeContext) -> None:
        self._gates = definition.get("gates", ())
        self._nodes: dict[str, Node] = {node["id"]: node for node in definition["nodes"]}
        self._places = {name: place for place, name in enumerate(self._nodes)}
        self._stage, self._run, self._progress = stage, stage.run, stage.progress

    def advance(self, message: str | None, approve: bool | None) -> FlowTurn:
        """The caller has made sure that the answer suits the pause."""
        stage, run = self._stage, self._run
        was, run.status, run.question, run.choices = run.status, "interrupted", "", ()
        if approve is False:
            self._finish("declined", run.reason)
        elif was == "escalated":
            self._finish("handed_off", run.reason, HUMAN)
        elif approve:
            stage.approval = self._progress.proposal
        elif message is not None:
            stage.hear(message)
            run.error = ""
            # A message goes no further than the node that it has woken.
            if was == "waiting" and self._reads_nothing(self._nodes[self._progress.node]):
                stage.consume()
        stage.world.save(run)
        try:
            while run.status == "interrupted":
                self._visit(self._nodes[self._progress.node])
                stage.world.save(run)
        except NoModelError:
            # Not saved, so the node will have its message again.
            run.error = f"node {quote(self._progress.node)} needs a model"
        return run.as_turn(*stage.said)

    @staticmethod
    def _reads_nothing(node: Node) -> bool:
        return not node.keys() & {"generate", "schema", "confirmGate"} and not node.get("choices")

    def _visit(self, node: Node) -> None:
        self._stage.budget = WorkBudget(NODE_WORK)
        try:
            self._follow(node, _KINDS[node["kind"]](node, self._stage))
        except OverBudget:
            self._fail(node, NodeError("it takes too much work"))
        except NodeError as fault:
            self._fail(node, fault)

    def _follow(self, node: Node, move: Transition | Pause) -> None:
        if isinstance(move, Pause) and move.status == "approval":
            self._pause(move)
        elif isinstance(move, Mapping) and "escalate" in move:
            self._run.reason = move["escalate"]
            self._pause(Pause("escalated", move["escalate"]))
        elif self._progress.is_failing:
            self._finish("ended", DEGRADED)
        elif isinstance(move, Pause | str):
            self._progress.message, self._progress.latest_collect = None, ""
            self._run.choices = tuple(node.get("choices", ()))
            ours = (text for role, text in self._progress.transcript[::-1] if role == "assistant")
            self._pause(Pause("waiting", next(ours, "")))
        elif "goto" in move:
            self._go(node, move["goto"], move.get("data"))
        elif "handoff" in move:
            self._finish("handed_off", move.get("reason", ""), move["handoff"])
        else:
            self._run.gates = tuple(gates.check_gate(gate, self._stage) for gate in self._gates)
            has_failed = any(map(gates.fails_the_flow, self._run.gates))
            self._run.outcome = "failed-verification" if has_failed else "passed"
            self._finish("ended", move["end"])

    def _go(self, node: Node, target: str, data: Mapping[str, Any] | None = None) -> None:
        progress, edge = self._progress, (self._places[node["id"]], self._places[target])
        if len(progress.edges) >= MAX_STEPS:
            self._give_up(node, f"the flow took {MAX_STEPS} steps without waiting", False)
        elif progress.edges.count(edge) >= 2:
            # Only once, or a rescue that leads back into the loop would go round for ever.
            may_jump, progress.has_looped = not progress.has_looped, True
            self._give_up(
                node, f"it went to {quote(target)} a third time without waiting", may_jump
            )
        else:
            if data:
                self._stage.keep(state={**progress.state, **data})
            progress.edges.append(edge)
            self._enter(target)

    def _fail(self, node: Node, fault: NodeError) -> None:
        progress = self._progress
        may_handle = not progress.is_failing and node["id"] != RESCUE
        if (
            isinstance(fault, RecoverableToolError)
            and progress.latest_collect
            and not progress.is_failing
        ):
            self._stage.say(str(fault), is_ours=True)
            progress.collected = {**progress.collected, progress.latest_collect: {}}
            self._go(node, progress.latest_collect)
        else:
            progress.is_failing = True
            self._give_up(node, str(fault), may_handle)

    def _give_up(self, node: Node, why: str, may_rescue: bool) -> None:
        if APOLOGY not in self._stage.said:
            self._stage.say(APOLOGY, is_ours=True)
        # The first cause says the most, unless the flow got over it.
        if may_rescue or not self._run.error:
            self._run.error = f"node {quote(node['id'])}: {why}"
        if may_rescue and RESCUE in self._nodes:
            self._enter(RESCUE)
        else:
            self._finish("ended", DEGRADED)

    def _enter(self, name: str) -> None:
        self._progress.node, self._progress.effect = name, None

    def _pause(self, pause: Pause) -> None:
        self._progress.effect, self._progress.edges, self._progress.has_looped = None, [], False
        self._run.status, self._run.question = pause.status, pause.question

    def _finish(self, status: FlowStatus, reason: str, agent: str = "") -> None:
        assert status in FINISHED
        self._run.status, self._run.reason, self._run.agent = status, reason, agent
        # Nothing of the conversation stays on disk.
        self._run.progress = FlowProgress()
