"""Find the parts of a tool's JSON Schemas that would cost other tools their place. Pure.

The TypeScript SDK compiles every output schema of a list with Ajv, and rejects the whole list if
one fails. A model's API likewise rejects a whole request for one invalid input schema. So an input
schema loses its invalid keywords, which only makes it looser. An output schema is optional, and
removing a keyword under `not` or `oneOf` would make it refuse good results, so it goes as a whole.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

from supervisor.kernel.client.js_patterns import is_js_pattern

Schema: TypeAlias = dict[str, Any]
Resolver: TypeAlias = Callable[[str], object]

# A longer chain of references is taken for a circle.
MAX_REFERENCE_CHAIN = 16

_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
_SUBSCHEMA = (
    *("additionalItems", "additionalProperties", "contains", "propertyNames", "not", "if", "then"),
    *("else", "unevaluatedItems", "unevaluatedProperties"),
)
_SUBSCHEMA_ARRAYS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SUBSCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_NUMBERS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength"),
    *("maxLength", "minItems", "maxItems", "minProperties", "maxProperties", "minContains"),
    "maxContains",
)
_TEXTS = ("$ref", "$id", "$schema", "$comment", "title", "description", "format", "pattern")
# Ajv keeps these in one table for all tools, where they can clash.
_IDENTIFIERS = ("$id", "$anchor", "$dynamicAnchor")
_REFUSED_BY_AJV = (
    *("id", "$async", "$dynamicRef", "$recursiveRef", "formatMinimum", "formatMaximum"),
    *("formatExclusiveMinimum", "formatExclusiveMaximum"),
)


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_array_of(value: object, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(is_item, value))


def _is_map_of(value: object, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and all(map(is_item, value.values()))


def _is_names(value: object) -> bool:
    return _is_array_of(value, lambda name: isinstance(name, str))


_IS_VALID: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_SUBSCHEMA, _is_schema),
    **dict.fromkeys(_SUBSCHEMA_ARRAYS, lambda v: bool(v) and _is_array_of(v, _is_schema)),
    **dict.fromkeys(_SUBSCHEMA_MAPS, lambda v: _is_map_of(v, _is_schema)),
    **dict.fromkeys(_NUMBERS, lambda v: type(v) in (int, float)),
    **dict.fromkeys(_TEXTS, lambda v: isinstance(v, str)),
    "type": lambda v: v in _TYPES or (bool(v) and _is_array_of(v, _TYPES.__contains__)),
    "items": lambda v: _is_schema(v) or _is_array_of(v, _is_schema),
    "enum": lambda v: bool(v) and isinstance(v, list),
    "examples": lambda v: isinstance(v, list),
    "required": _is_names,
    "uniqueItems": lambda v: isinstance(v, bool),
    "dependentRequired": lambda v: _is_map_of(v, _is_names),
    "dependencies": lambda v: _is_map_of(v, lambda item: _is_schema(item) or _is_names(item)),
}


def repair_input_schema(root: Schema) -> str | None:
    """Remove what is invalid from the schema. Return the first keyword that was, if any."""
    first = None
    # Under an identifier, a reference may mean something that is not looked for here.
    checks_references = not _has_identifier(root)
    for schema in _subschemas(root):
        properties = schema.get("properties")
        if isinstance(properties, dict):  # One bad parameter does not cost the others theirs.
            for name in [name for name in properties if not _is_schema(properties[name])]:
                properties[name], first = {}, first or "properties"
        for keyword in _invalid_keywords(schema):
            del schema[keyword]
            first = first or keyword
    resolve = _resolver(root)
    for schema in _subschemas(root) if checks_references else ():
        if not _leads_to_schema(resolve, schema):
            del schema["$ref"]
            first = first or "$ref"
    return first


def output_schema_fault(root: object) -> str | None:
    """The first keyword for which a client may fail to compile the schema, if there is one."""
    if not isinstance(root, dict):
        return "type"
    if _has_identifier(root):
        return "$id"
    resolve = _resolver(root)
    for schema in _subschemas(root):
        if fault := next(_output_faults(resolve, schema), None):
            return fault
    return None


def _output_faults(resolve: Resolver, schema: Schema) -> Iterator[str]:
    yield from _invalid_keywords(schema)
    yield from filter(schema.__contains__, _REFUSED_BY_AJV)
    if not _leads_to_schema(resolve, schema):
        yield "$ref"
    if "nullable" in schema:
        is_contradiction = not schema["nullable"] and "null" in schema.get("type", ())
        if is_contradiction or "type" not in schema or not isinstance(schema["nullable"], bool):
            yield "nullable"
    if not all(
        map(is_js_pattern, [schema.get("pattern", ""), *schema.get("patternProperties", ())])
    ):
        yield "pattern"


def _invalid_keywords(schema: Schema) -> list[str]:
    return [key for key, value in schema.items() if key in _IS_VALID and not _IS_VALID[key](value)]


def _subschemas(root: Schema) -> Iterator[Schema]:
    """Each schema within `root` or referred to from it, once. The caller may change it."""
    pending: list[object] = [root]
    seen = set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for keyword, value in schema.items():
            if keyword == "$ref":
                pending.append(_resolve(root, value))
            elif keyword in (*_SUBSCHEMA_MAPS, "dependencies") and isinstance(value, dict):
                pending += value.values()
            elif keyword in (*_SUBSCHEMA, *_SUBSCHEMA_ARRAYS, "items"):
                pending += value if isinstance(value, list) else [value]


def _leads_to_schema(resolve: Resolver, schema: Any) -> bool:
    for _ in range(MAX_REFERENCE_CHAIN):
        if not (isinstance(schema, dict) and "$ref" in schema):
            return _is_schema(schema)
        schema = resolve(schema["$ref"]) if isinstance(schema["$ref"], str) else None
    return False


def _resolver(root: Schema) -> Resolver:
    """`_resolve` with a memory, since thousands of references may lead to one that is long."""
    return functools.cache(functools.partial(_resolve, root))


def _resolve(root: Schema, reference: object) -> object:
    """What a JSON pointer into the schema itself refers to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: object = root
    for escaped in reference.split("/")[1:]:
        step = unquote(escaped).replace("~1", "/").replace("~0", "~")
        if isinstance(target, dict):
            target = target.get(step)
        elif isinstance(target, list) and step.isascii() and step.isdigit() and len(step) < 9:
            target = target[int(step)] if int(step) < len(target) else None
        else:
            return None
    return target


def _has_identifier(root: Schema) -> bool:
    pending: list[object] = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            if any(isinstance(value.get(key), str) for key in _IDENTIFIERS):
                return True
            pending += value.values()
    return False
