"""Whether a predicate holds. Pure. Validation has bounded its depth."""

import operator
from collections.abc import Mapping
from typing import Any

from supervisor.agent.flows.scope import MISSING, FlowScope

_ORDERS = {"lt": operator.lt, "lte": operator.le, "gt": operator.gt, "gte": operator.ge}


def holds(predicate: Mapping[str, Any], scope: FlowScope) -> bool:
    def operand(key: str) -> Any:
        source = predicate[key]
        return scope.get(source["path"]) if "path" in source else source["literal"]

    match op := predicate["op"]:
        case "and" | "or":
            return (all if op == "and" else any)(holds(each, scope) for each in predicate["args"])
        case "not":
            return not holds(predicate["arg"], scope)
        case "exists" | "notExists":
            return bool((scope.get(predicate["path"]) is not MISSING) == (op == "exists"))
        case "truthy" | "falsy":
            value = operand("value")
            is_truthy = value is not MISSING and (isinstance(value, list | dict) or bool(value))
            return bool(is_truthy == (op == "truthy"))
        case "in" | "notIn":
            value = operand("value")
            return bool(any(_equal(value, each) for each in predicate["set"]) == (op == "in"))
    left, right = operand("left"), operand("right")
    if left is MISSING or right is MISSING:
        return False
    if op in _ORDERS:
        return _kind(left) is _kind(right) in (float, str) and bool(_ORDERS[op](left, right))
    return bool(_equal(left, right) == (op == "eq"))


def _equal(left: object, right: object) -> bool:
    if isinstance(left, list | dict):
        return left is right
    return _kind(left) is _kind(right) and left == right


def _kind(value: object) -> type:
    return float if type(value) is int else type(value)
