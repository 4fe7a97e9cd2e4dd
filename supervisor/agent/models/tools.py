"""Describe MCP tools in the part of JSON Schema that providers accept at the top level. Pure.

What is taken out of a schema goes into the description. Calls are still checked against the whole.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from attrs import frozen

_BRANCHES = ("allOf", "anyOf", "oneOf")
_REFUSED = (*_BRANCHES, "enum", "const", "not", "$ref")
_ANY_KEY = re.compile(r"(?s).*")


@frozen
class FlatTool:
    name: str
    description: str
    schema: dict[str, Any]


def flatten_tool(tool: Mapping[str, Any], legal_key: re.Pattern[str] = _ANY_KEY) -> FlatTool:
    """`legal_key` is what the provider allows as the name of a property."""
    whole = _object(tool.get("inputSchema"))
    schema = {key: value for key, value in whole.items() if key not in _REFUSED}
    unsaid = {key: value for key, value in whole.items() if key in _REFUSED}
    properties: dict[str, Any] = {}
    for part in _parts(whole):
        for key, value in _object(part.get("properties")).items():
            if legal_key.fullmatch(key):
                properties.setdefault(key, value)
            else:
                unsaid.setdefault("properties", {})[key] = value
    schema |= {"type": "object", "properties": properties}
    if "properties" in unsaid:
        schema.pop("additionalProperties", None)
    if not isinstance(schema.get("required", []), list):
        del schema["required"]
    description = text if isinstance(text := tool.get("description"), str) else ""
    if unsaid:
        description += f"\nThe arguments must also match this JSON Schema: {json.dumps(unsaid)}"
    return FlatTool(tool["name"], description.strip(), schema)


def _parts(whole: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schema, its branches, and the definitions that those refer to."""
    branches = [b for key in _BRANCHES if isinstance(whole.get(key), list) for b in whole[key]]
    for part in map(_object, (whole, *branches)):
        yield part
        match str(part.get("$ref")).split("/"):
            case ["#", shelf, name]:
                yield _object(_object(whole.get(shelf)).get(name))


def _object(value: object) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {}
