"""A flow's gates: the checks at its `end`, each a predicate or a model acting as a judge."""

from collections.abc import Mapping
from typing import Any

from supervisor.agent.flows.context import TOO_LARGE, NodeContext, NodeError, NoModelError
from supervisor.agent.flows.predicates import holds
from supervisor.agent.flows.prompts import judge_request, parse_answer
from supervisor.agent.flows.scope import MISSING, within_limits

MAX_REASON = 2000


def check_gate(gate: Mapping[str, Any], context: NodeContext) -> dict[str, Any]:
    """The gate's result, as `FlowTurn.gates` shows it. `passed` is None if it could not run."""
    try:
        passed, reason = _evaluate(gate, context)
    except NoModelError:
        passed, reason = None, "a judge needs a model. Run the flow with --model PROVIDER:NAME"
    except NodeError as error:
        passed, reason = None, str(error)
    reason = reason[:MAX_REASON]
    return {"id": gate["id"], "severity": gate["severity"], "passed": passed, "reason": reason}


def fails_the_flow(result: Mapping[str, Any]) -> bool:
    """Whether the gate could not run, or is a blocking one that did not pass."""
    return result["passed"] is None or (result["severity"] == "blocking" and not result["passed"])


def _evaluate(gate: Mapping[str, Any], context: NodeContext) -> tuple[bool, str]:
    """Whether the gate passes, and a judge's reason."""
    if "when" in gate:
        return holds(gate["when"], context.scope), ""
    values = {path: context.scope.get(path) for path in gate["inputs"]}
    inputs = {path: None if value is MISSING else value for path, value in values.items()}
    context.reserve_model_call()
    if not within_limits(inputs):
        raise NodeError(f"its inputs {TOO_LARGE}")
    match parse_answer(context.complete(judge_request(inputs, gate.get("rubric", ""))), schema={}):
        case {"pass": bool(passed), **rest}:
            return passed, reason if isinstance(reason := rest.get("reason"), str) else ""
    raise NodeError("the judge gave no verdict")
