"""The little of JSON Schema that inference reads: type, properties, required and items.

Schemas come unchecked from the plugin, so anything unexpected counts as unknown. They are shared
and never changed. A long state path makes one deeper than any document, so nothing here recurses
over a schema, and every step is paid from the budget.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from supervisor.bundle.limits import WorkBudget

# None is the unknown schema.
Schema = Mapping[str, Any] | None
Missing = Literal["missing"]

MISSING: Missing = "missing"
OPEN_OBJECT: Schema = {"type": "object"}

_SCALAR_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
}


def object_of(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties}


def schema_of_literal(value: object) -> Schema:
    if isinstance(value, dict):
        return object_of({key: schema_of_literal(member) for key, member in value.items()})
    return {"type": _SCALAR_TYPES.get(type(value), "array")}


def schema_at(schema: Schema, segments: Sequence[str], budget: WorkBudget) -> Schema | Missing:
    """The schema at a path, or `MISSING` where the schema proves that there is nothing."""
    for segment in segments:
        if schema is None:
            return None
        declared = schema.get("type")
        types = [declared] if isinstance(declared, str) else declared
        if isinstance(types, list):
            budget.spend(len(types))
            if "object" not in types:
                return MISSING
        if (properties := _properties(schema)) is None:
            return None
        if segment not in properties:
            return MISSING
        schema = _known(properties[segment])
    return schema


def with_field(
    schema: Schema, segments: Sequence[str], field: Schema, budget: WorkBudget
) -> Schema:
    """A copy of `schema` with a path set, creating the objects on the way."""
    top: dict[str, Any] = {"": schema}
    holder, key = top, ""
    for segment in segments:
        existing = _properties(holder.get(key)) or {}
        budget.spend(2 + len(existing) // 4)
        copy = dict(existing)
        holder[key] = object_of(copy)
        holder, key = copy, segment
    holder[key] = field
    return _known(top[""])


def join(left: Schema, right: Schema, budget: WorkBudget) -> Schema:
    """Unite two schemas' properties; where either side lists none, the result is open."""
    top: dict[str, Any] = {}
    pending: list[tuple[dict[str, Any], str, object, object]] = [(top, "", left, right)]
    while pending:
        holder, key, one, other = pending.pop()
        ours, theirs = _properties(one), _properties(other)
        if ours is None or theirs is None:
            holder[key] = OPEN_OBJECT
            continue
        budget.spend(2 + len(ours) // 4 + len(theirs))
        united = {**ours, **theirs}
        holder[key] = object_of(united)
        pending += [(united, name, ours[name], theirs[name]) for name in theirs if name in ours]
    return _known(top[""])


def conflicts(source: Schema, destination: Schema, budget: WorkBudget) -> bool:
    """Whether a value of the source schema provably doesn't fit the destination."""
    pending: list[tuple[object, object]] = [(source, destination)]
    while pending:
        given, wanted = map(_known, pending.pop())
        if given is None or wanted is None:
            continue
        types = (given.get("type"), wanted.get("type"))
        if all(isinstance(name, str) for name in types):
            one, other = ("number" if name == "integer" else name for name in types)
            if one != other:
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


def _known(schema: object) -> Schema:
    return schema if isinstance(schema, Mapping) else None


def _properties(schema: object) -> Mapping[str, Any] | None:
    return _known(schema.get("properties")) if isinstance(schema, Mapping) else None
