"""What a client is shown of the tools, so that their schemas do not fill its model's context."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated

import msgspec
from attrs import evolve, frozen
from msgspec import Meta, Raw, Struct

from supervisor.gateway import tool_search
from supervisor.ipc import Error, is_object, parse
from supervisor.kernel import Call, Kernel, Tool, ToolResult
from supervisor.kernel.model.calls import text_block
from supervisor.kernel.model.hints import hints_of
from supervisor.settings import PluginSettings
from supervisor.text import printable

CALL_TOOL, DESCRIBE_TOOL, SEARCH_TOOLS = "call_tool", "describe_tool", "search_tools"
GATEWAY_TOOLS = frozenset({CALL_TOOL, DESCRIBE_TOOL, SEARCH_TOOLS})
# No tokenizer is every model's, so this is an estimate.
BYTES_PER_TOKEN = 4

_NO_ARGUMENTS = Raw(b"{}")


def _own(name: str, description: str, required: list[str], /, **properties: object) -> Tool:
    definition: dict[str, object] = {
        "name": name,
        "description": description,
        "inputSchema": {"type": "object", "properties": properties, "required": required},
    }
    if name != CALL_TOOL:
        definition["annotations"] = {"readOnlyHint": True, "openWorldHint": False}
    return Tool(name, "", description, msgspec.json.encode(definition))


_NAME = {"type": "string", "description": "The tool's name."}
_CALL = _own(
    CALL_TOOL,
    f"Call a tool that {SEARCH_TOOLS} found. Get its parameters from {DESCRIBE_TOOL} first.",
    ["name"],
    name=_NAME,
    arguments={"type": "object", "additionalProperties": True},
)
_DESCRIBE = _own(
    DESCRIBE_TOOL, "Get the whole description of a tool, and its parameters.", ["name"], name=_NAME
)
_SEARCH = _own(
    SEARCH_TOOLS,
    "Find tools by words in their names and descriptions, best first.",
    [],
    query={"type": "string", "description": "A few words. Leave out to list every tool."},
    offset={"type": "integer", "minimum": 0, "description": "How many results to skip."},
)


class _NamedToolArguments(Struct):
    name: str
    arguments: Raw = _NO_ARGUMENTS


class _SearchToolsArguments(Struct):
    query: str | None = None
    offset: Annotated[int, Meta(ge=0)] | None = None


@frozen
class TokenCost:
    """The tokens of one server's definitions, in full."""

    tokens: int
    budget: int

    @property
    def is_deferred(self) -> bool:
        return self.tokens > self.budget


def tokens_of(tool: Tool) -> int:
    return -(-len(tool.raw) // BYTES_PER_TOKEN)


class ToolView:
    """It keeps nothing, since a reload may change the tools, the budgets and the mode."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    @property
    def is_fixed(self) -> bool:
        return self._kernel.gateway.tools == "search"

    def costs(self, tools: Iterable[Tool]) -> dict[tuple[str, str], TokenCost]:
        """By plugin and server."""
        sums: Counter[tuple[str, str]] = Counter()
        for tool in tools:
            sums[tool.plugin, tool.server] += tokens_of(tool)
        costs = {}
        for key, tokens in sorted(sums.items()):
            member = self._kernel.plugins.get(key[0])
            costs[key] = TokenCost(
                tokens, (member.settings if member else PluginSettings()).token_budget
            )
        return costs

    def present(self, tools: list[Tool]) -> list[Tool]:
        if self.is_fixed:
            return [_CALL, _DESCRIBE, _SEARCH]
        deferred = {key for key, cost in self.costs(tools).items() if cost.is_deferred}
        if not deferred:
            return tools
        shown = [_brief(tool) if (tool.plugin, tool.server) in deferred else tool for tool in tools]
        return sorted([*shown, _DESCRIBE], key=lambda tool: tool.name)

    async def resolve(self, call: Call) -> Call | ToolResult:
        """The call to dispatch, or the answer."""
        if call.tool not in GATEWAY_TOOLS or (call.tool != DESCRIBE_TOOL and not self.is_fixed):
            return call
        run = await self._kernel.run_of(call.caller)
        offered = {each.tool.name: each for each in run.tools()}
        if call.tool == SEARCH_TOOLS:
            if isinstance(asked := parse(call.arguments, _SearchToolsArguments), Error):
                return ToolResult.failure(f"{SEARCH_TOOLS}: {asked.message}")
            tools = (each.tool for each in offered.values())
            found = tool_search.search(tools, asked.query or "", asked.offset or 0)
            return ToolResult.of(text_block(found))
        if isinstance(named := parse(call.arguments, _NamedToolArguments), Error):
            return ToolResult.failure(f"{call.tool}: {named.message}")
        if call.tool == CALL_TOOL and named.name not in GATEWAY_TOOLS:
            arguments = _NO_ARGUMENTS if named.arguments == Raw(b"null") else named.arguments
            if not is_object(arguments):
                return ToolResult.failure(f"{CALL_TOOL}: `arguments` must be an object.")
            return msgspec.structs.replace(call, tool=named.name, arguments=arguments)
        if call.tool == DESCRIBE_TOOL and named.name in offered:
            return ToolResult.of(text_block(offered[named.name].tool.raw.decode()))
        return ToolResult.failure(f"No plugin offers a tool named {printable(named.name, 100)!r}.")


def _brief(tool: Tool) -> Tool:
    """The hints stay, because clients decide by them whether to ask their user."""
    description = f"{tool_search.summary(tool)} (Call {DESCRIBE_TOOL} for its parameters.)".lstrip()
    definition: dict[str, object] = {
        "name": tool.name,
        "description": description,
        "inputSchema": {"type": "object", "additionalProperties": True},
    }
    if hints := hints_of(tool):
        definition["annotations"] = hints
    raw = msgspec.json.encode(definition)
    return evolve(tool, description=description, raw=raw) if len(raw) < len(tool.raw) else tool
