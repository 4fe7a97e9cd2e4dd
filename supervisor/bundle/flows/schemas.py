"""Infer and compare JSON Schemas, of which only type, properties, required and items are read.

None is the unknown schema, which allows anything. Schemas come unchecked from the plugin, so
anything unexpected in one counts as unknown. They are shared, and never changed. A long state path
makes a schema deeper than any document, so nothing here recurses over a schema, and every step is
paid from the budget.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from supervisor.bundle.limits import WorkBudget

Schema = Mapping[str, Any] | None

OPEN_OBJECT: Schema = {"type": "object"}

_NUMBERS = {"integer", "number"}
_SCALAR_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
}


class Missing:
    """Stands in place of a schema where it is certain that no value exists."""


def object_of(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties}


def schema_of_literal(value: object) -> Schema:
    if isinstance(value, dict):
        return object_of({key: schema_of_literal(member) for key, member in value.items()})
    return {"type": _SCALAR_TYPES.get(type(value), "array")}


def schema_at(schema: Schema, segments: Sequence[str], budget: WorkBudget) -> Schema | Missing:
    """Return the schema of the value at a path, or `Missing` if the schema rules one out."""
    for segment in segments:
        if schema is None:
            return None
        declared = schema.get("type")
        types = [declared] if isinstance(declared, str) else declared
        if isinstance(types, list):
            budget.spend(len(types))
            if "object" not in types:
                return Missing()
        if (properties := _properties(schema)) is None:
            return None
        if segment not in properties:
            return Missing()
        schema = _as_schema(properties[segment])
    return schema


def with_field(schema: Schema, path: Sequence[str], field: Schema, budget: WorkBudget) -> Schema:
    """Return a copy of `schema` in which a path has the schema `field`, with objects on the way."""
    top: dict[str, Any] = {"": schema}
    parent, key = top, ""
    for segment in path:
        existing = _properties(parent.get(key)) or {}
        budget.spend(2 + len(existing) // 4)
        copy = dict(existing)
        parent[key] = object_of(copy)
        parent, key = copy, segment
    parent[key] = field
    return _as_schema(top[""])


def join(left: Schema, right: Schema, budget: WorkBudget) -> Schema:
    """Unite the properties of two schemas. Where either lists none, the result is open."""
    top: dict[str, Any] = {}
    pending: list[tuple[dict[str, Any], str, object, object]] = [(top, "", left, right)]
    while pending:
        parent, key, one, other = pending.pop()
        ours, theirs = _properties(one), _properties(other)
        if ours is None or theirs is None:
            parent[key] = OPEN_OBJECT
            continue
        budget.spend(2 + len(ours) // 4 + len(theirs))
        united = {**ours, **theirs}
        parent[key] = object_of(united)
        pending += [(united, name, ours[name], theirs[name]) for name in theirs if name in ours]
    return _as_schema(top[""])


def conflicts(source: Schema, destination: Schema, budget: WorkBudget) -> bool:
    """Whether a value of the `source` schema is certain not to fit the `destination`."""
    pending: list[tuple[object, object]] = [(source, destination)]
    while pending:
        given, wanted = map(_as_schema, pending.pop())
        if given is None or wanted is None:
            continue
        given_type, wanted_type = given.get("type"), wanted.get("type")
        both_named = isinstance(given_type, str) and isinstance(wanted_type, str)
        if both_named and given_type != wanted_type and {given_type, wanted_type} != _NUMBERS:
            return True
        have, want = _properties(given) or {}, _properties(wanted) or {}
        required = wanted.get("required")
        required = required if isinstance(required, list) else []
        budget.spend(2 + len(want) + len(required))
        if any(isinstance(name, str) and name not in have for name in required):
            return True
        pending.append((given.get("items"), wanted.get("items")))
        pending += [(have[name], want[name]) for name in want if name in have]
    return False


def _as_schema(schema: object) -> Schema:
    return schema if isinstance(schema, Mapping) else None


def _properties(schema: object) -> Mapping[str, Any] | None:
    return _as_schema(schema.get("properties")) if isinstance(schema, Mapping) else None
