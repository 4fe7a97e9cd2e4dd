"""The reply, decide and action nodes. Each returns the transition to take, or a `Pause`."""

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

_UNKNOWN = "the run was stopped during this call. Its outcome is unknown, so it is not repeated"


def reply(node: Node, context: NodeContext) -> Transition:
    """Say the node's template, or a text that the model writes."""
    if "response" in node:
        text = context.scope.render(node["response"]["template"])
    else:
        text = context.ask_model(prompts.REPLY, node)
        context.consume_message()
    context.set_result(node, text)
    context.say(text)
    return _route(node, context, "next")


def decide(node: Node, context: NodeContext) -> Transition | Pause:
    """Branch on the person's yes or no, or on the model's answer to the node's schema."""
    gate, message = node.get("confirmGate"), context.progress.message
    if message is None and (gate or node.get("choices")):
        return Pause("waiting")
    if gate:
        # A no is left for the next node, since it often holds a correction.
        if (branch := classify_confirmation(message or "")) != "onDecline":
            context.consume_message()
        transition: Transition = gate.get(branch, "stay")
        return transition
    # Without a schema the answer can only be the empty object, which needs no model.
    answer = context.ask_model(prompts.DECIDE, node, node["schema"]) if "schema" in node else {}
    if "schema" in node or node.get("choices"):
        context.consume_message()
    if answer is MISSING:
        raise NodeError("the model gave no structured answer")
    context.set_result(node, answer)
    return _route(node, context, "otherwise")


def action(node: Node, context: NodeContext) -> Transition | Pause:
    """Call the node's tool, unless this visit had already called it before a kill."""
    progress = context.progress
    result = progress.effect or _call_tool(node, context)
    if isinstance(result, Pause):
        return result
    if result.outcome == "recoverable":
        raise RecoverableToolError(result.value)
    if result.outcome != "ok":
        raise NodeError(_UNKNOWN if result.outcome == "unknown" else result.value)
    context.set_result(node, result.value)
    if "bind" in node:
        context.update(state=with_value(progress.state, node["bind"], result.value, context.budget))
    return _route(node, context, "next")


def _call_tool(node: Node, context: NodeContext) -> ActionResult | Pause:
    """Make the call, with the run saved before and after it, or pause for its approval.

    An approval is good for one call, and only with the arguments that were shown. They are
    compared by digest, because the request context may have changed during the pause.
    """
    arguments, progress = context.scope.arguments(node.get("args", {})), context.progress
    if not within_limits(arguments):
        raise NodeError(f"its arguments {TOO_LARGE}")
    proposal = context.runtime.propose(node["tool"], arguments)
    digest = hashlib.sha256(compact_json([proposal.tool, arguments]).encode()).hexdigest()
    is_approved = context.approved_digest == digest
    context.approved_digest = ""
    if not is_approved and (proposal.needs_approval or node.get("approval")):
        progress.proposal = digest
        return Pause("approval", proposal.question)
    progress.effect = ActionResult("unknown")
    context.runtime.save(context.run)
    progress.effect = context.runtime.call(proposal, is_approved)
    context.runtime.save(context.run)
    return progress.effect


def _route(node: Node, context: NodeContext, default_key: str) -> Transition:
    """The transition of the first route that holds, else the node's `default_key`, else "stay"."""
    scope = context.scope
    matching = (route["to"] for route in node.get("routes", ()) if holds(route["when"], scope))
    transition: Transition = next(matching, node.get(default_key, "stay"))
    return transition
