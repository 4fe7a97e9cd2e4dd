"""The reply, decide and action nodes. Each returns its transition, or pauses."""

import hashlib

from supervisor.agent.flows import prompts
from supervisor.agent.flows.context import (
    TOO_LARGE,
    Node,
    NodeContext,
    NodeError,
    Pause,
    RecoverableToolError,
    Transition,
)
from supervisor.agent.flows.predicates import holds
from supervisor.agent.flows.record import ActionResult
from supervisor.agent.flows.resolvers import classify_confirmation
from supervisor.agent.flows.scope import MISSING, compact_json, with_value, within_limits


def reply(node: Node, stage: NodeContext) -> Transition:
    if "response" in node:
        text = stage.scope.render(node["response"]["template"])
    else:
        text = stage.consult(prompts.REPLY, node)
        stage.consume()
    stage.record(node, text)
    stage.say(text)
    return _route(node, stage, "next")


def decide(node: Node, stage: NodeContext) -> Transition | Pause:
    gate, message = node.get("confirmGate"), stage.progress.message
    if message is None and (gate or node.get("choices")):
        return Pause("waiting")
    if gate:
        if (branch := classify_confirmation(message or "")) != "onDecline":
            stage.consume()
        transition: Transition = gate.get(branch, "stay")
        return transition
    # Without a schema the answer can only be the empty object, which takes no model.
    answer = stage.consult(prompts.DECIDE, node, node["schema"]) if "schema" in node else {}
    if "schema" in node or node.get("choices"):
        stage.consume()
    if answer is MISSING:
        raise NodeError("the model gave no structured answer")
    stage.record(node, answer)
    return _route(node, stage, "otherwise")


def action(node: Node, stage: NodeContext) -> Transition | Pause:
    effect = stage.progress.effect or _call(node, stage)
    if isinstance(effect, Pause):
        return effect
    if effect.outcome == "unknown":
        raise NodeError(
            "the run was stopped during this call. Its outcome is unknown, so it is not repeated"
        )
    if effect.outcome != "ok":
        raise (RecoverableToolError if effect.outcome == "recoverable" else NodeError)(effect.value)
    stage.record(node, effect.value)
    if "bind" in node:
        stage.keep(state=with_value(stage.progress.state, node["bind"], effect.value, stage.budget))
    return _route(node, stage, "next")


def _call(node: Node, stage: NodeContext) -> ActionResult | Pause:
    arguments, progress = stage.scope.arguments(node.get("args", {})), stage.progress
    if not within_limits(arguments):
        raise NodeError(f"its arguments {TOO_LARGE}")
    proposal = stage.world.propose(node["tool"], arguments)
    # A yes is good for one call, and only as it was shown: the context may since have changed.
    digest = hashlib.sha256(compact_json([proposal.tool, arguments]).encode()).hexdigest()
    is_approved, stage.approval = stage.approval == digest, ""
    if not is_approved and (proposal.asks or node.get("approval")):
        progress.proposal = digest
        return Pause("approval", proposal.question)
    progress.effect = ActionResult("unknown")
    stage.world.save(stage.run)
    progress.effect = stage.world.call(proposal, is_approved)
    stage.world.save(stage.run)
    return progress.effect


def _route(node: Node, stage: NodeContext, fallback: str) -> Transition:
    scope = stage.scope
    taken = (route["to"] for route in node.get("routes", ()) if holds(route["when"], scope))
    transition: Transition = next(taken, node.get(fallback, "stay"))
    return transition
