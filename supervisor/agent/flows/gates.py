"""The checks at a flow's `end`."""

from collections.abc import Mapping
from typing import Any

from supervisor.agent.flows.context import TOO_LARGE, NodeContext, NodeError, NoModelError
from supervisor.agent.flows.predicates import holds
from supervisor.agent.flows.prompts import judge_request, parse_answer
from supervisor.agent.flows.scope import MISSING, within_limits

LONGEST_REASON = 2000


def check_gate(gate: Mapping[str, Any], stage: NodeContext) -> dict[str, Any]:
    """`passed` is None if the check could not run."""
    try:
        passed, reason = (
            (holds(gate["when"], stage.scope), "") if "when" in gate else _judge(gate, stage)
        )
    except NoModelError:
        passed, reason = None, "a judge needs a model. Run the flow with --model PROVIDER:NAME"
    except NodeError as fault:
        passed, reason = None, str(fault)
    verdict = {"passed": passed, "reason": reason[:LONGEST_REASON]}
    return {"id": gate["id"], "severity": gate["severity"], **verdict}


def fails_the_flow(verdict: Mapping[str, Any]) -> bool:
    return verdict["passed"] is None or (
        verdict["severity"] == "blocking" and not verdict["passed"]
    )


def _judge(gate: Mapping[str, Any], stage: NodeContext) -> tuple[bool, str]:
    found = {path: stage.scope.get(path) for path in gate["inputs"]}
    inputs = {path: None if value is MISSING else value for path, value in found.items()}
    stage.claim_model()
    if not within_limits(inputs):
        raise NodeError(f"its inputs {TOO_LARGE}")
    match parse_answer(stage.complete(judge_request(inputs, gate.get("rubric", ""))), {}):
        case {"pass": bool(passed), **rest}:
            return passed, reason if isinstance(reason := rest.get("reason"), str) else ""
    raise NodeError("the judge gave no verdict")
