"""Reshape what a child sent only as far as the client's version demands. Pure."""

from collections.abc import Mapping

import msgspec
from msgspec import Raw, Struct

from supervisor.ipc import INVALID_PARAMS, Error, is_object, parse
from supervisor.kernel import Tool, ToolResult
from supervisor.kernel.model.calls import text_block
from supervisor.kernel.model.protocol import (
    CAPABILITIES_KEY,
    IDENTITY,
    LEGACY_VERSIONS,
    META,
    MODERN_VERSION,
    UNSUPPORTED_VERSION,
    VERSION_KEY,
)
from supervisor.text import has_more_values

NO_SUCH_RESOURCE = -32002
_NOT_REUSABLE = {"ttlMs": 0, "cacheScope": "private"}
# The version in which each later kind of content arrived.
_CONTENT_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}
# Taking a result apart costs time and memory for each value, on the event loop.
MAX_RESHAPED_VALUES = 50_000


class _TypedMember(Struct):
    type: str | list[str] = ""
    uri: str = ""


class _OutputSchemaMember(Struct, rename="camel"):
    output_schema: _TypedMember = msgspec.field(default_factory=lambda: _TypedMember("object"))


class _CachingMembers(Struct, rename="camel"):
    result_type: str = "complete"
    ttl_ms: Raw = Raw()
    cache_scope: Raw = Raw()


def version_of(meta: dict[str, Raw], negotiated: str) -> str | Error:
    if VERSION_KEY not in meta:
        return negotiated
    version = parse(meta[VERSION_KEY], str)
    if isinstance(version, Error) or CAPABILITIES_KEY not in meta:
        return Error(INVALID_PARAMS, f"_meta needs {VERSION_KEY} and {CAPABILITIES_KEY}")
    if version != MODERN_VERSION and version not in LEGACY_VERSIONS:
        data = {"supported": [MODERN_VERSION, *LEGACY_VERSIONS], "requested": version}
        return Error(UNSUPPORTED_VERSION, "Unsupported protocol version", _raw(data))
    return version


def gateway_result(version: str, result: Mapping[str, object]) -> Mapping[str, object]:
    """A result of our own."""
    modern = {"resultType": "complete", "_meta": {META + "serverInfo": IDENTITY}}
    return {**modern, **result} if version == MODERN_VERSION else result


def uncacheable_result(version: str, result: Mapping[str, object]) -> Mapping[str, object]:
    """A result of our own that a client may not reuse, since children come and go."""
    return gateway_result(
        version, {**_NOT_REUSABLE, **result} if version == MODERN_VERSION else result
    )


def with_cache_defaults(version: str, raw: Raw) -> Raw:
    """A child's result, with what a legacy one does not say about reusing it."""
    found = parse(raw, _CachingMembers) if version == MODERN_VERSION else None
    if not isinstance(found, _CachingMembers) or found.result_type != "complete":
        return raw
    given = {"ttlMs": found.ttl_ms, "cacheScope": found.cache_scope}
    missing = {key: value for key, value in _NOT_REUSABLE.items() if not given[key]}
    return _extended(raw, missing) if missing else raw


def with_result_type(version: str, result: ToolResult) -> Raw:
    if version != MODERN_VERSION or result.outline.result_type:
        return result.raw
    return _extended(result.raw, {"resultType": "complete"})


def no_such_resource(version: str, uri: str) -> Error:
    return resource_error(version, Error(NO_SUCH_RESOURCE, "Resource not found"), uri)


def resource_error(version: str, error: Error, uri: str) -> Error:
    """The eras have different codes for a resource that does not exist."""
    if error.code not in (NO_SUCH_RESOURCE, INVALID_PARAMS):
        return error
    code = INVALID_PARAMS if version == MODERN_VERSION else NO_SUCH_RESOURCE
    return Error(code, error.message, error.data or _raw({"uri": uri}))


def tool_for(version: str, tool: Tool) -> Raw:
    """Legacy versions know only objects as structured output."""
    if version != MODERN_VERSION and b'"outputSchema"' in tool.raw:
        found = parse(tool.raw, _OutputSchemaMember)
        if isinstance(found, Error) or found.output_schema.type != "object":
            tool = tool.without_output_schema()
    return Raw(tool.raw)


def result_for(version: str, result: ToolResult) -> object:
    if version == MODERN_VERSION:
        return with_result_type(version, result)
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


def _extended(raw: Raw, more: Mapping[str, object]) -> Raw:
    # Last, so that they win over a null that the child may have sent.
    members = bytes(raw)[:-1].rstrip()
    return Raw(b"".join((members, b"" if members == b"{" else b",", msgspec.json.encode(more)[1:])))


def _raw(value: object) -> Raw:
    return Raw(msgspec.json.encode(value))


def _block_for(version: str, block: Raw) -> object:
    found = parse(block, _TypedMember)
    if isinstance(found, Error) or _CONTENT_SINCE.get(str(found.type), "") <= version:
        return block
    return text_block(found.uri or f"({found.type} content, which MCP {version} cannot carry)")
