"""The reply, decide and action nodes. Each returns its transition, or pauses."""

import hashlib

from supervisor.agent.flows import prompts
from supervisor.agent.flows.predicates import holds
from supervisor.agent.flows.reading import classify
from supervisor.agent.flows.record import Effect
from supervisor.agent.flows.scope import MISSING, compact, fits, with_value
from supervisor.agent.flows.stage import (
    TOO_LARGE,
    Failure,
    Node,
    Pause,
    Recoverable,
    Stage,
    Transition,
)


def reply(node: Node, stage: Stage) -> Transition:
    if "response" in node:
        text = stage.scope.render(node["response"]["template"])
    else:
        text = stage.consult(prompts.REPLY, node)
        stage.consume()
    stage.record(node, text)
    stage.say(text)
    return _route(node, stage, "next")


def decide(node: Node, stage: Stage) -> Transition | Pause:
    gate, message = node.get("confirmGate"), stage.progress.message
    if message is None and (gate or node.get("choices")):
        return Pause("waiting")
    if gate:
        if (branch := classify(message or "")) != "onDecline":
            stage.consume()
        transition: Transition = gate.get(branch, "stay")
        return transition
    # Without a schema the answer can only be the empty object, which takes no model.
    answer = stage.consult(prompts.DECIDE, node, node["schema"]) if "schema" in node else {}
    if "schema" in node or node.get("choices"):
        stage.consume()
    if answer is MISSING:
        raise Failure("the model gave no structured answer")
    stage.record(node, answer)
    return _route(node, stage, "otherwise")


def action(node: Node, stage: Stage) -> Transition | Pause:
    effect = stage.progress.effect or _call(node, stage)
    if isinstance(effect, Pause):
        return effect
    if effect.outcome == "unknown":
        raise Failure(
            "the run was stopped during this call. Its outcome is unknown, so it is not repeated"
        )
    if effect.outcome != "ok":
        raise (Recoverable if effect.outcome == "recoverable" else Failure)(effect.value)
    stage.record(node, effect.value)
    if "bind" in node:
        stage.keep(state=with_value(stage.progress.state, node["bind"], effect.value, stage.budget))
    return _route(node, stage, "next")


def _call(node: Node, stage: Stage) -> Effect | Pause:
    arguments, progress = stage.scope.arguments(node.get("args", {})), stage.progress
    if not fits(arguments):
        raise Failure(f"its arguments {TOO_LARGE}")
    proposal = stage.world.propose(node["tool"], arguments)
    # A yes is good for one call, and only as it was shown: the context may since have changed.
    digest = hashlib.sha256(compact([proposal.tool, arguments]).encode()).hexdigest()
    is_approved, stage.approval = stage.approval == digest, ""
    if not is_approved and (proposal.asks or node.get("approval")):
        progress.proposal = digest
        return Pause("approval", proposal.question)
    progress.effect = Effect("unknown")
    stage.world.save(stage.run)
    progress.effect = stage.world.call(proposal, is_approved)
    stage.world.save(stage.run)
    return progress.effect


def _route(node: Node, stage: Stage, fallback: str) -> Transition:
    scope = stage.scope
    taken = (route["to"] for route in node.get("routes", ()) if holds(route["when"], scope))
    transition: Transition = next(taken, node.get(fallback, "stay"))
    return transition
