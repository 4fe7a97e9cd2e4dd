"""Fit results to the client's version of MCP, changing a child's bytes only if need be. No I/O."""

from collections.abc import Mapping

import msgspec
from msgspec import Raw, Struct

from supervisor.ipc import INVALID_PARAMS, Error, is_object, members_of, parse, to_raw
from supervisor.kernel import Tool, ToolResult
from supervisor.kernel.model import protocol
from supervisor.kernel.model.calls import text_block
from supervisor.kernel.model.hints import task_support_of
from supervisor.kernel.model.protocol import CAPABILITIES_KEY, MODERN_VERSION, VERSION_KEY
from supervisor.text import has_more_values

NO_SUCH_RESOURCE = -32002
_SERVER_INFO = {protocol.META + "serverInfo": protocol.IDENTITY}
_MODERN_MEMBERS = {"resultType": "complete", "_meta": _SERVER_INFO}
_NOT_REUSABLE = {"ttlMs": 0, "cacheScope": "private"}
# The version in which each later kind of content arrived.
_CONTENT_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}
_ALL_CONTENT_SINCE = max(_CONTENT_SINCE.values())
# Taking a result apart costs time and memory for each value, on the event loop.
MAX_RESHAPED_VALUES = 50_000


class _TypedMember(Struct):
    """What is needed of a content block, or of a JSON schema."""

    type: str | list[str] = ""
    uri: str = ""


class _CachingMembers(Struct, rename="camel"):
    """What a result says about how it may be cached."""

    result_type: str = "complete"
    ttl_ms: Raw = Raw()
    cache_scope: Raw = Raw()


def version_of(meta: dict[str, Raw], negotiated: str) -> str | Error:
    """The version that a request names in its `_meta`, or else the session's."""
    if VERSION_KEY not in meta:
        return negotiated
    version = parse(meta[VERSION_KEY], str)
    if isinstance(version, Error) or CAPABILITIES_KEY not in meta:
        return Error(INVALID_PARAMS, f"_meta needs {VERSION_KEY} and {CAPABILITIES_KEY}")
    if version != MODERN_VERSION and version not in protocol.LEGACY_VERSIONS:
        data = {"supported": [MODERN_VERSION, *protocol.LEGACY_VERSIONS], "requested": version}
        return Error(protocol.UNSUPPORTED_VERSION, "Unsupported protocol version", to_raw(data))
    return version


def no_completion(version: str) -> object:
    result: dict[str, object] = {"completion": {"values": []}}
    return modern_result(result) if version == MODERN_VERSION else result


def modern_result(result: Mapping[str, object]) -> object:
    """A result of the gateway's own, for a modern client."""
    return {**_MODERN_MEMBERS, **result}


def uncacheable_result(version: str, result: Mapping[str, object] | Error) -> object:
    """A result of the gateway's own, not to be cached as children come and go. Errors pass."""
    if version != MODERN_VERSION or isinstance(result, Error):
        return result
    return {**_MODERN_MEMBERS, **_NOT_REUSABLE, **result}


def with_cache_defaults(version: str, raw: Raw) -> Raw:
    """For a modern client, mark a child's result as uncacheable unless it says otherwise."""
    parsed = parse(raw, _CachingMembers) if version == MODERN_VERSION else None
    if not isinstance(parsed, _CachingMembers) or parsed.result_type != "complete":
        return raw
    given = {"ttlMs": parsed.ttl_ms, "cacheScope": parsed.cache_scope}
    missing = {key: value for key, value in _NOT_REUSABLE.items() if not given[key]}
    return _with_members(raw, missing) if missing else raw


def with_result_type(version: str, result: ToolResult) -> Raw:
    """For a modern client, add the `resultType` that a legacy child leaves out."""
    if version != MODERN_VERSION or result.summary.result_type:
        return result.raw
    return _with_members(result.raw, {"resultType": "complete"})


def no_such_resource(version: str, uri: str) -> Error:
    return resource_error(version, Error(NO_SUCH_RESOURCE, "Resource not found"), uri)


def resource_error(version: str, error: Error, uri: str) -> Error:
    """Give the error for a missing resource the code that the client's era has for it."""
    if error.code not in (NO_SUCH_RESOURCE, INVALID_PARAMS):
        return error
    code = INVALID_PARAMS if version == MODERN_VERSION else NO_SUCH_RESOURCE
    return Error(code, error.message, error.data or to_raw({"uri": uri}))


def tool_for(version: str, tool: Tool) -> Raw:
    """A tool's definition. For a legacy client it loses an output schema that is no object's.

    No tool needs a task of the client, since the kernel follows the server's.
    """
    if version != MODERN_VERSION and b'"outputSchema"' in tool.raw:
        schema = parse(members_of(tool.raw).get("outputSchema", b'{"type":"object"}'), _TypedMember)
        if isinstance(schema, Error) or schema.type != "object":
            tool = tool.without_output_schema()
    if task_support_of(tool) == "required":
        members = members_of(tool.raw)
        execution = {**members_of(members["execution"]), "taskSupport": "optional"}
        return to_raw({**members, "execution": execution})
    return Raw(tool.raw)


def result_for(version: str, result: ToolResult) -> object:
    """A tool's result, less what a legacy client's version cannot carry.

    That is structured content which is no object, and kinds of content that came later.
    """
    if version == MODERN_VERSION:
        return with_result_type(version, result)
    structured = result.summary.structured_content
    fits = not structured or is_object(structured)
    if fits and version >= _ALL_CONTENT_SINCE:
        return result.raw
    later_kinds = [kind for kind, since in _CONTENT_SINCE.items() if version < since]
    text = bytes(result.raw)
    if fits and not any(f'"{kind}"'.encode() in text for kind in later_kinds):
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


def _with_members(raw: Raw, more: Mapping[str, object]) -> Raw:
    """Append members to a JSON object. Being last, they win over a null that the child sent."""
    members = bytes(raw)[:-1].rstrip()
    comma = b"" if members == b"{" else b","
    return Raw(b"".join((members, comma, msgspec.json.encode(more)[1:])))


def _block_for(version: str, block: Raw) -> object:
    """The content block, or text in its place if the version lacks its kind."""
    parsed = parse(block, _TypedMember)
    if isinstance(parsed, Error) or _CONTENT_SINCE.get(str(parsed.type), "") <= version:
        return block
    return text_block(parsed.uri or f"({parsed.type} content, which MCP {version} cannot carry)")
