"""Rewrite a tool's schema into the subset of JSON Schema that providers accept at its top level.

The rules that are taken out of the schema are appended to the tool's description. A call's
arguments are still checked against the original schema.
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from msgspec import Struct

_BRANCH_KEYWORDS = ("allOf", "anyOf", "oneOf")
_UNSUPPORTED_KEYWORDS = (*_BRANCH_KEYWORDS, "enum", "const", "not", "$ref")
_ANY_NAME = re.compile(r"(?s).*")


class FlatTool(Struct, frozen=True):
    """A tool whose schema is a plain object with properties."""

    name: str
    description: str
    schema: dict[str, Any]


def flatten_tool(tool: Mapping[str, Any], legal_name: re.Pattern[str] = _ANY_NAME) -> FlatTool:
    """Flatten an MCP tool definition. `legal_name` is what the provider allows for a property."""
    original = _as_object(tool.get("inputSchema"))
    schema = {key: value for key, value in original.items() if key not in _UNSUPPORTED_KEYWORDS}
    removed = {key: value for key, value in original.items() if key in _UNSUPPORTED_KEYWORDS}
    properties: dict[str, Any] = {}
    for subschema in _subschemas(original):
        for name, value in _as_object(subschema.get("properties")).items():
            if legal_name.fullmatch(name):
                properties.setdefault(name, value)
            else:
                removed.setdefault("properties", {})[name] = value
    schema |= {"type": "object", "properties": properties}
    if "properties" in removed:
        schema.pop("additionalProperties", None)
    if not isinstance(schema.get("required", []), list):
        del schema["required"]
    description = text if isinstance(text := tool.get("description"), str) else ""
    if removed:
        description += f"\nThe arguments must also match this JSON Schema: {json.dumps(removed)}"
    return FlatTool(tool["name"], description.strip(), schema)


def _subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schema, its branches, and the definitions that the schema or a branch refers to."""
    lists = (schema[key] for key in _BRANCH_KEYWORDS if isinstance(schema.get(key), list))
    for subschema in map(_as_object, chain([schema], *lists)):
        yield subschema
        match str(subschema.get("$ref")).split("/"):
            case ["#", section, name]:
                yield _as_object(_as_object(schema.get(section)).get(name))


def _as_object(value: object) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {}
