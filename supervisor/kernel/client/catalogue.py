"""Check the entries of a server's lists, and keep those that are fit to publish. Pure.

Clients reject a whole list for one malformed entry, so each entry is repaired or withheld. The
private structs below describe the fields whose types clients check. Any other field is passed on.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct, field

from supervisor.ipc import Error, members_of, parse
from supervisor.kernel.client.paging import PROMPTS, RESOURCES, TOOLS, ListKind
from supervisor.kernel.client.schemas import output_schema_fault, repair_input_schema
from supervisor.kernel.model.calls import Tool
from supervisor.kernel.model.hints import EffectHints
from supervisor.kernel.model.names import tool_name
from supervisor.kernel.secrets.masking import Mask
from supervisor.settings import ToolNames
from supervisor.text import printable

MAX_PROBLEMS = 20
MAX_TOOL_BYTES = 1024 * 1024
MAX_INSTRUCTIONS = 8000

_URI = re.compile(r"[A-Za-z{][^:]{0,100}:|\{")


class _ToolAnnotations(EffectHints):
    """A tool's `annotations`."""

    title: str = ""


class _Icon(Struct, rename="camel"):
    """One of an entry's `icons`."""

    src: str
    mime_type: str = ""
    sizes: list[str] = []
    theme: Literal["light", "dark"] = "light"


class _Execution(Struct, rename="camel"):
    """A tool's `execution`."""

    task_support: Literal["forbidden", "optional", "required"] = "forbidden"


class _Schema(Struct):
    """The top level of a tool's input or output schema."""

    type: str | list[str] = "object"
    dialect: str = field(name="$schema", default="")
    properties: dict[str, dict[str, Any] | bool] = {}
    required: list[str] = []


class _ToolDefinition(Struct, rename="camel"):
    """A tool."""

    name: str
    input_schema: _Schema
    output_schema: _Schema | None = None
    title: str = ""
    description: str = ""
    annotations: _ToolAnnotations | None = None
    icons: list[_Icon] = []
    execution: _Execution | None = None
    meta: dict[str, Any] = field(name="_meta", default_factory=dict)


class _PromptArgument(Struct):
    """One of a prompt's `arguments`."""

    name: str
    title: str = ""
    description: str = ""
    required: bool = False


class _ToolSummary(Struct):
    """The little that is read of a cached tool, which was checked before it was cached."""

    name: str
    description: str = ""


class _ResourceAnnotations(Struct, rename="camel"):
    """The `annotations` of a resource or a template."""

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
    meta: dict[str, Any] = field(name="_meta", default_factory=dict)


_TOOL_SHAPES = _ToolDefinition, _ToolAnnotations, _Schema
_OTHER_SHAPES = _NonToolEntry, _PromptArgument, _ResourceAnnotations
_CHECKED_FIELDS = {
    name for shape in (*_TOOL_SHAPES, *_OTHER_SHAPES) for name in shape.__struct_encode_fields__
}


class ServerCatalogue(Struct, dict=True):
    """One server's checked lists. Two catalogues are equal if they would publish the same.

    `tools` and `prompts` map each published name to the entry and the server's own name for it.
    `resources` and `templates` map URIs to entries. `unfit_tools` counts the tools that are left
    out as malformed, and `folder_aliases` are those of the process that listed them. `problems`
    says what was repaired or withheld, and does not count in equality.
    """

    plugin: str
    server: str
    prefix: str
    capabilities: frozenset[str] = frozenset()
    tools: dict[str, tuple[Tool, str]] = {}
    prompts: dict[str, tuple[Raw, str]] = {}
    resources: dict[str, Raw] = {}
    templates: dict[str, Raw] = {}
    instructions: str = ""
    unfit_tools: int = 0
    folder_aliases: dict[str, str] = {}

    def __post_init__(self) -> None:
        self.problems: list[str] = []

    def add(self, kind: ListKind, raw: Raw, mask: Mask) -> None:
        """Mask and check an entry as the server listed it, and keep it or note a problem."""
        if len(raw) > MAX_TOOL_BYTES:
            self.add_problem(f"a {kind.noun} of over {MAX_TOOL_BYTES} bytes is withheld")
        elif (masked := mask.json(raw, is_prose=False)) is None:
            self.add_problem(f"a {kind.noun} is withheld: the secrets in it could not be masked")
        elif isinstance(entry := parse(masked, dict[str, Any]), Error):
            self.add_problem(f"a {kind.noun} is withheld: {entry.message}")
        else:
            _drop_nulls(entry, "annotations", "inputSchema", "outputSchema", "arguments")
            label = f"{kind.noun} {printable(str(entry.get('name')), 80)!r}"
            try:
                if kind is TOOLS:
                    self._add_tool(entry, label)
                else:
                    self._add_non_tool(kind, entry)
            except msgspec.ValidationError as error:
                self.add_problem(f"{label} is withheld: {error}")

    def set_instructions(self, text: str, mask: Mask) -> None:
        masked = mask.text(text)
        self.instructions = masked[:MAX_INSTRUCTIONS]
        if len(masked) > MAX_INSTRUCTIONS:
            self.add_problem(f"its instructions are cut at {MAX_INSTRUCTIONS} characters")

    def restore_tool(self, raw: Raw, own_name: str) -> None:
        """Add or replace a tool that has been checked before, perhaps under another prefix."""
        if not isinstance(checked := parse(raw, _ToolSummary), Error):
            name = tool_name(self.prefix, own_name)
            definition = bytes(raw if checked.name == name else renamed(raw, name))
            tool = Tool(name, self.plugin, checked.description, definition, self.server)
            self.tools[name] = tool, own_name

    def restore_prompt(self, raw: Raw, own_name: str) -> None:
        name = tool_name(self.prefix, own_name)
        self.prompts[name] = renamed(raw, name), own_name

    def policy_names(self, published: str) -> ToolNames:
        """The names by which the user's rules may refer to a tool."""
        _, own_name = self.tools[published]
        return ToolNames(own_name, self.prefix, published)

    def add_problem(self, problem: str) -> None:
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(problem)

    def _add_non_tool(self, kind: ListKind, entry: dict[str, Any]) -> None:
        """Raises ValidationError if the entry is to be withheld."""
        checked = msgspec.convert(entry, _NonToolEntry)
        uri = checked.uri if kind is RESOURCES else checked.uri_template
        if kind is PROMPTS:
            name = tool_name(self.prefix, checked.name)
            raw = Raw(msgspec.json.encode({**entry, "name": name}))
            self.prompts.setdefault(name, (raw, checked.name))
        elif _URI.match(uri):
            by_uri = self.resources if kind is RESOURCES else self.templates
            by_uri.setdefault(uri, Raw(msgspec.json.encode(entry)))
        else:
            raise msgspec.ValidationError("it needs a URI that begins with a scheme")

    def _add_tool(self, entry: dict[str, Any], label: str) -> None:
        """Raises ValidationError if the entry is to be withheld."""
        schema = entry.setdefault("inputSchema", {})
        repairs = list(repair_schemas(entry))
        definition = msgspec.convert(entry, _ToolDefinition)
        name = tool_name(self.prefix, definition.name)
        if definition.input_schema.type != "object":
            raise msgspec.ValidationError('its inputSchema needs "type": "object"')
        if not definition.name or name in self.tools:
            raise msgspec.ValidationError("its name is empty or is used twice")
        if "type" not in schema:
            schema["type"] = "object"
            repairs.append('its inputSchema lacked "type": "object"')
        if repairs:
            self.add_problem(f"{label} is repaired: {'; '.join(repairs)}")
        _expand_boolean_schemas(schema)
        _expand_boolean_schemas(entry.get("outputSchema", {}))
        raw = msgspec.json.encode({**entry, "name": name})
        tool = Tool(name, self.plugin, definition.description, raw, self.server)
        self.tools[name] = tool, definition.name


def renamed(definition: Raw | bytes, name: str) -> Raw:
    return Raw(msgspec.json.encode({**members_of(definition), "name": name}))


def repair_schemas(tool: dict[str, Any]) -> Iterator[str]:
    """Take from a tool's schemas what clients would choke on, and yield a note of each repair."""
    if isinstance(schema := tool["inputSchema"], dict) and (fault := repair_input_schema(schema)):
        yield f"an invalid {fault!r} is removed from its inputSchema"
    if isinstance(schema := tool.get("outputSchema", {}), dict):
        schema.pop("$id", None)  # A client would take another tool's schema of this id for it.
    if fault := output_schema_fault(schema):
        del tool["outputSchema"]
        yield f"its outputSchema is left out, since clients may not be able to use its {fault!r}"


def _drop_nulls(entry: dict[str, Any], *nested_keys: str) -> None:
    """Remove checked fields that are null, also from the objects under `nested_keys`.

    Some servers write null for "absent", which strict clients refuse.
    """
    for key in entry.keys() & _CHECKED_FIELDS:
        if entry[key] is None:
            del entry[key]
    for value in map(entry.get, nested_keys):
        for nested in value if isinstance(value, list) else [value]:
            if isinstance(nested, dict):
                _drop_nulls(nested)


def _expand_boolean_schemas(schema: dict[str, Any]) -> None:
    """Rewrite the properties whose schema is `true` or `false`: legacy clients want objects."""
    for name, value in (properties := schema.get("properties", {})).items():
        if isinstance(value, bool):
            properties[name] = {} if value else {"not": {}}
