"""Evaluate a flow's predicates. Validation has already bounded how deep they nest."""

import operator
from collections.abc import Mapping
from typing import Any

from supervisor.agent.flows.scope import MISSING, FlowScope

_COMPARISONS = {"lt": operator.lt, "lte": operator.le, "gt": operator.gt, "gte": operator.ge}


def holds(predicate: Mapping[str, Any], scope: FlowScope) -> bool:
    """Whether the predicate is true. No value is coerced to another type."""

    def operand(key: str) -> Any:
        source = predicate[key]
        return scope.get(source["path"]) if "path" in source else source["literal"]

    match op := predicate["op"]:
        case "and":
            return all(holds(argument, scope) for argument in predicate["args"])
        case "or":
            return any(holds(argument, scope) for argument in predicate["args"])
        case "not":
            return not holds(predicate["arg"], scope)
        case "exists" | "notExists":
            exists = scope.get(predicate["path"]) is not MISSING
            return exists if op == "exists" else not exists
        case "truthy" | "falsy":
            value = operand("value")
            is_truthy = value is not MISSING and (isinstance(value, list | dict) or bool(value))
            return is_truthy if op == "truthy" else not is_truthy
        case "in" | "notIn":
            value = operand("value")
            is_in = any(_equal(value, member) for member in predicate["set"])
            return is_in if op == "in" else not is_in
    left, right = operand("left"), operand("right")
    if left is MISSING or right is MISSING:
        return False
    if op in _COMPARISONS:
        is_ordered = {_json_type(left), _json_type(right)} in ({float}, {str})
        return is_ordered and bool(_COMPARISONS[op](left, right))
    return _equal(left, right) if op == "eq" else not _equal(left, right)


def _equal(left: object, right: object) -> bool:
    """Scalars are equal by type and value, and containers only if they are the same object."""
    if isinstance(left, list | dict):
        return left is right
    return _json_type(left) is _json_type(right) and left == right


def _json_type(value: object) -> type:
    """The value's JSON type: integers and floats are both numbers, and booleans are not."""
    return float if type(value) is int else type(value)
