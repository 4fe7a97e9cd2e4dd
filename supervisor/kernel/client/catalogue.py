"""Vet a child's lists. Pure.

Clients reject a whole list for one malformed entry, so each entry is repaired or withheld.
"""

import re
from typing import Any, Literal

import msgspec
from attrs import define, field
from msgspec import Raw, Struct

from supervisor.ipc import Error, parse
from supervisor.kernel.client.paging import PROMPTS, RESOURCES, TOOLS, ListKind
from supervisor.kernel.model.calls import Tool
from supervisor.kernel.model.names import tool_name
from supervisor.kernel.secrets.masking import Mask
from supervisor.settings import ToolNames
from supervisor.text import printable

MAX_PROBLEMS = 20
MAX_TOOL_BYTES = 1024 * 1024

_URI = re.compile(r"[A-Za-z{][^:]{0,100}:|\{")


class _ToolAnnotations(Struct, rename="camel"):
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


class _ToolDefinition(Struct, rename="camel"):
    """The fields whose types clients check. Any other is passed on as it is."""

    name: str
    input_schema: _Schema
    output_schema: _Schema | None = None
    title: str = ""
    description: str = ""
    annotations: _ToolAnnotations | None = None
    icons: list[_Icon] = []
    execution: _Execution | None = None
    meta: dict[str, Any] = msgspec.field(name="_meta", default_factory=dict)


class _PromptArgument(Struct):
    name: str
    title: str = ""
    description: str = ""
    required: bool = False


class _ToolSummary(Struct):
    name: str
    description: str = ""


class _ResourceAnnotations(Struct, rename="camel"):
    audience: list[Literal["user", "assistant"]] = []
    priority: float = 0
    last_modified: str = ""


class _NonToolEntry(Struct, rename="camel"):
    """A prompt, a resource or a template."""

    name: str
    uri: str = ""
    uri_template: str = ""
    title: str = ""
    description: str = ""
    mime_type: str = ""
    size: float = 0
    arguments: list[_PromptArgument] = []
    annotations: _ResourceAnnotations | None = None
    icons: list[_Icon] = []
    meta: dict[str, Any] = msgspec.field(name="_meta", default_factory=dict)


@define
class ServerCatalogue:
    """A server's lists. A tool or prompt is under its offered name, with the server's own."""

    plugin: str
    server: str
    prefix: str
    capabilities: frozenset[str] = frozenset()
    tools: dict[str, tuple[Tool, str]] = field(factory=dict)
    prompts: dict[str, tuple[Raw, str]] = field(factory=dict)
    resources: dict[str, Raw] = field(factory=dict)
    templates: dict[str, Raw] = field(factory=dict)
    problems: list[str] = field(factory=list, eq=False)

    def add(self, kind: ListKind, raw: Raw, mask: Mask) -> None:
        if len(raw) > MAX_TOOL_BYTES:
            self.add_problem(f"a {kind.noun} of over {MAX_TOOL_BYTES} bytes is withheld")
            return
        masked = mask.json(raw, is_prose=False)
        if masked is None:
            self.add_problem(f"a {kind.noun} is withheld: the secrets in it could not be masked")
            return
        entry = parse(masked, dict[str, Any])
        if isinstance(entry, Error):
            self.add_problem(f"a {kind.noun} is withheld: {entry.message}")
            return
        entry = _without_nulls(entry, "annotations", "inputSchema", "outputSchema", "arguments")
        label = repr(printable(str(entry.get("name")), 80))
        if kind is TOOLS:
            self._add_tool(entry, label)
        elif fault := self._add_other(kind, entry):
            self.add_problem(f"{kind.noun} {label} is withheld: {fault}")

    def restore_tool(self, raw: Raw, own_name: str) -> None:
        """Take back a tool that was vetted before."""
        if not isinstance(found := parse(raw, _ToolSummary), Error):
            tool = Tool(found.name, self.plugin, found.description, bytes(raw), self.server)
            self.tools[tool.name] = tool, own_name

    def _add_other(self, kind: ListKind, entry: dict[str, Any]) -> str | None:
        try:
            found = msgspec.convert(entry, _NonToolEntry)
        except msgspec.ValidationError as fault:
            return str(fault)
        uri = found.uri if kind is RESOURCES else found.uri_template
        if kind is PROMPTS:
            name = tool_name(self.prefix, found.name)
            raw = Raw(msgspec.json.encode({**entry, "name": name}))
            self.prompts.setdefault(name, (raw, found.name))
        elif not _URI.match(uri):
            return "it needs a URI that begins with a scheme"
        else:
            known = self.resources if kind is RESOURCES else self.templates
            known.setdefault(uri, Raw(msgspec.json.encode(entry)))
        return None

    def _add_tool(self, entry: dict[str, Any], label: str) -> None:
        untyped = isinstance(schema := entry.setdefault("inputSchema", {}), dict) and (
            "type" not in schema
        )
        try:
            definition = msgspec.convert(entry, _ToolDefinition)
        except msgspec.ValidationError as fault:
            self.add_problem(f"tool {label} is withheld: {fault}")
            return
        name = tool_name(self.prefix, definition.name)
        if definition.input_schema.type != "object":
            self.add_problem(f'tool {label} is withheld: its inputSchema needs "type": "object"')
        elif not definition.name or name in self.tools:
            self.add_problem(f"tool {label} is withheld: its name is empty or is used twice")
        else:
            if untyped:
                schema["type"] = "object"
                self.add_problem(
                    f'tool {label} is repaired: its inputSchema lacked "type": "object"'
                )
            _spell_out_booleans(schema)
            _spell_out_booleans(entry.get("outputSchema", {}))
            raw_tool = msgspec.json.encode({**entry, "name": name})
            tool = Tool(name, self.plugin, definition.description, raw_tool, self.server)
            self.tools[name] = tool, definition.name

    def policy_names(self, offered: str) -> ToolNames:
        return ToolNames(self.tools[offered][1], self.prefix, offered)

    def add_problem(self, problem: str) -> None:
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(problem)


def _without_nulls(entry: dict[str, Any], *nested: str) -> dict[str, Any]:
    """Some servers write null for "absent", which strict clients refuse."""
    return {
        key: _cleaned(value) if key in nested else value
        for key, value in entry.items()
        if value is not None or key not in _NULLABLE
    }


def _cleaned(value: object) -> object:
    if isinstance(value, list):
        return [_without_nulls(each) if isinstance(each, dict) else each for each in value]
    return _without_nulls(value) if isinstance(value, dict) else value


_NULLABLE = {
    found.encode_name
    for shape in (
        _ToolDefinition,
        _ToolAnnotations,
        _Schema,
        _NonToolEntry,
        _PromptArgument,
        _ResourceAnnotations,
    )
    for found in msgspec.structs.fields(shape)
}


def _spell_out_booleans(schema: dict[str, Any]) -> None:
    """`true` and `false` are schemas, but legacy clients want an object for each property."""
    for name, value in (properties := schema.get("properties", {})).items():
        if isinstance(value, bool):
            properties[name] = {} if value else {"not": {}}
