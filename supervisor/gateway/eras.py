"""Reshape what a child sent only as far as the client's version demands. Pure."""

import msgspec
from msgspec import Raw, Struct

from supervisor.ipc import Error, is_object, parse
from supervisor.kernel import Tool, ToolResult
from supervisor.kernel.calls import text_block
from supervisor.kernel.protocol import IDENTITY, META, MODERN_VERSION
from supervisor.text import has_more_values

# The version in which each later kind of content arrived.
_CONTENT_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}
# Taking a result apart costs time and memory for each value, on the event loop.
MAX_RESHAPED_VALUES = 50_000


class _Typed(Struct):
    type: str | list[str] = ""
    uri: str = ""


class _Output(Struct, rename="camel"):
    output_schema: _Typed = msgspec.field(default_factory=lambda: _Typed("object"))


def complete(result: dict[str, object]) -> dict[str, object]:
    """A modern result that clients may not reuse, since children come and go."""
    fields = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    return {**result, **fields, "_meta": {META + "serverInfo": IDENTITY}}


def tool_for(version: str, tool: Tool) -> Raw:
    """Legacy versions know only objects as structured output."""
    if version != MODERN_VERSION and b'"outputSchema"' in tool.raw:
        found = parse(tool.raw, _Output)
        if isinstance(found, Error) or found.output_schema.type != "object":
            members = msgspec.json.decode(tool.raw, type=dict[str, Raw])
            del members["outputSchema"]
            return Raw(msgspec.json.encode(members))
    return Raw(tool.raw)


def result_for(version: str, result: ToolResult) -> object:
    if version == MODERN_VERSION:
        return result.raw if result.outline.result_type else _with_result_type(result.raw)
    structured = result.outline.structured_content
    fits = not structured or is_object(structured)
    unknown = [kind for kind, since in _CONTENT_SINCE.items() if version < since]
    if fits and not unknown:
        return result.raw
    text = bytes(result.raw)
    if fits and not any(f'"{kind}"'.encode() in text for kind in unknown):
        return result.raw
    if has_more_values(text, MAX_RESHAPED_VALUES):
        return ToolResult.failure(f"The result has too many parts to convert to MCP {version}.").raw
    members = parse(result.raw, dict[str, Raw])
    if isinstance(members, Error):
        return result.raw
    if not fits:
        del members["structuredContent"]
    blocks = parse(members.get("content", b""), list[Raw])
    if isinstance(blocks, Error):
        return members
    return {**members, "content": [_block_for(version, block) for block in blocks]}


def _with_result_type(raw: Raw) -> Raw:
    # Last, so that it wins over a null that the child may have sent.
    members = bytes(raw)[:-1].rstrip()
    return Raw(b"".join((members, b"" if members == b"{" else b",", b'"resultType":"complete"}')))


def _block_for(version: str, block: Raw) -> object:
    found = parse(block, _Typed)
    if isinstance(found, Error) or _CONTENT_SINCE.get(str(found.type), "") <= version:
        return block
    return text_block(found.uri or f"({found.type} content, which MCP {version} cannot carry)")
