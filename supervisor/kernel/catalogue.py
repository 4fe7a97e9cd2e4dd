"""Vet a child's tool list. Pure.

Clients reject a whole list for one malformed entry, so each entry is repaired or withheld.
"""

from typing import Any, Literal

import msgspec
from attrs import define, field
from msgspec import Raw, Struct

from supervisor.ipc import Error, parse
from supervisor.kernel.calls import Tool
from supervisor.kernel.masking import Mask
from supervisor.kernel.names import tool_name
from supervisor.kernel.policy import Names
from supervisor.text import printable

MAX_PROBLEMS = 20
MAX_TOOL_BYTES = 1024 * 1024


class _Hints(Struct, rename="camel"):
    title: str = ""
    read_only_hint: bool = False
    destructive_hint: bool = False
    idempotent_hint: bool = False
    open_world_hint: bool = False


class _Icon(Struct, rename="camel"):
    src: str
    mime_type: str = ""
    sizes: list[str] = []
    theme: Literal["light", "dark"] = "light"


class _Execution(Struct, rename="camel"):
    task_support: Literal["forbidden", "optional", "required"] = "forbidden"


class _Schema(Struct):
    type: str | list[str] = "object"
    dialect: str = msgspec.field(name="$schema", default="")
    properties: dict[str, dict[str, Any] | bool] = {}
    required: list[str] = []


class _Definition(Struct, rename="camel"):
    """The fields whose types clients check. Any other is passed on as it is."""

    name: str
    input_schema: _Schema
    output_schema: _Schema | None = None
    title: str = ""
    description: str = ""
    annotations: _Hints | None = None
    icons: list[_Icon] = []
    execution: _Execution | None = None
    meta: dict[str, Any] = msgspec.field(name="_meta", default_factory=dict)


@define
class Catalogue:
    """A child's tools by their offered names, each with the child's own name for it."""

    plugin: str
    prefix: str
    tools: dict[str, tuple[Tool, str]] = field(factory=dict)
    problems: list[str] = field(factory=list)

    def add(self, raw: Raw, mask: Mask) -> None:
        if len(raw) > MAX_TOOL_BYTES:
            self.complain(f"a tool of over {MAX_TOOL_BYTES} bytes is withheld")
            return
        masked = mask.definition(raw) if mask else raw
        if masked is None:
            self.complain("a tool is withheld: the secrets in it could not be masked")
            return
        entry = parse(masked, dict[str, Any])
        if isinstance(entry, Error):
            self.complain(f"a tool is withheld: {entry.message}")
            return
        entry = _without_nulls(entry, "annotations", "inputSchema", "outputSchema")
        label = repr(printable(str(entry.get("name")), 80))
        untyped = isinstance(schema := entry.setdefault("inputSchema", {}), dict) and (
            "type" not in schema
        )
        try:
            definition = msgspec.convert(entry, _Definition)
        except msgspec.ValidationError as fault:
            self.complain(f"tool {label} is withheld: {fault}")
            return
        name = tool_name(self.prefix, definition.name)
        if definition.input_schema.type != "object":
            self.complain(f'tool {label} is withheld: its inputSchema needs "type": "object"')
        elif not definition.name or name in self.tools:
            self.complain(f"tool {label} is withheld: its name is empty or is used twice")
        else:
            if untyped:
                schema["type"] = "object"
                self.complain(f'tool {label} is repaired: its inputSchema lacked "type": "object"')
            _spell_out_booleans(schema)
            _spell_out_booleans(entry.get("outputSchema", {}))
            raw_tool = msgspec.json.encode({**entry, "name": name})
            tool = Tool(name, self.plugin, definition.description, raw_tool)
            self.tools[name] = tool, definition.name

    def names(self, offered: str) -> Names:
        return Names(self.tools[offered][1], self.prefix, offered)

    def complain(self, problem: str) -> None:
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(problem)


def _without_nulls(entry: dict[str, Any], *nested: str) -> dict[str, Any]:
    """Some servers write null for "absent", which strict clients refuse."""
    return {
        key: _without_nulls(value) if key in nested and isinstance(value, dict) else value
        for key, value in entry.items()
        if value is not None or key not in _NULLABLE
    }


_NULLABLE = {
    found.encode_name
    for shape in (_Definition, _Hints, _Schema)
    for found in msgspec.structs.fields(shape)
}


def _spell_out_booleans(schema: dict[str, Any]) -> None:
    """`true` and `false` are schemas, but legacy clients want an object for each property."""
    for name, value in (properties := schema.get("properties", {})).items():
        if isinstance(value, bool):
            properties[name] = {} if value else {"not": {}}
