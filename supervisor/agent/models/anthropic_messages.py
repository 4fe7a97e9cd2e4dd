"""Anthropic's messages."""

import re
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from types import ModuleType
from typing import Any

import msgspec
from attrs import evolve
from msgspec import Struct, field

from supervisor.agent.models.failures import stream_error
from supervisor.agent.models.interface import ModelError, ModelRequest
from supervisor.agent.models.reply_builder import PartialCall, ReplyBuilder, TokenCount
from supervisor.agent.models.tools import flatten_tool
from supervisor.extproto.values import Message

# The API demands a limit. This is the room that compaction leaves in the window.
MAX_TOKENS = 32_000

_PROPERTY = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}


def send(
    sdk: ModuleType, options: dict[str, Any], model: str, request: ModelRequest
) -> AbstractAsyncContextManager[Any]:
    body: dict[str, Any] = {"messages": _turns(request)}
    if request.system:
        body["system"] = [{"type": "text", "text": request.system, **_BREAKPOINT}]
    if request.tools:
        offers = (flatten_tool(tool, _PROPERTY) for tool in request.tools)
        body["tools"] = [
            {"name": o.name, "description": o.description, "input_schema": o.schema} for o in offers
        ]
        body["tools"][-1] |= _BREAKPOINT
        if not request.may_call:
            body["tool_choice"] = {"type": "none"}
    messages = sdk.AsyncAnthropic(**options).messages.with_streaming_response
    response: AbstractAsyncContextManager[Any] = messages.create(
        model=model, stream=True, max_tokens=request.max_tokens or MAX_TOKENS, **body
    )
    return response


def _turns(request: ModelRequest) -> list[dict[str, Any]]:
    kept = request.messages[: len(request.messages) - request.passing]
    # The cache is searched only some 20 blocks back from a breakpoint, and one batch of calls can
    # be longer. So the end of the previous request is marked too.
    answers = [at for at, message in enumerate(kept) if message.role == "assistant"]
    marked = {len(kept) - 1, *(at - 1 for at in answers[-1:])}
    turns: list[dict[str, Any]] = []
    for at, message in enumerate(request.messages):
        role = "assistant" if message.role == "assistant" else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += _blocks(message)
        if at in marked:
            turns[-1]["content"][-1] |= _BREAKPOINT
    return turns


def _blocks(message: Message) -> Iterator[dict[str, Any]]:
    if message.role == "tool":
        yield {
            "type": "tool_result",
            "tool_use_id": message.call_id,
            "is_error": message.is_error,
            "content": list(_blocks(evolve(message, role="user"))),
        }
        return
    if message.text:
        yield {"type": "text", "text": message.text}
    for image in message.images:
        source = {"type": "base64", "media_type": image.mime_type, "data": image.data}
        yield {"type": "image", "source": source}
    for call in message.calls:
        arguments = msgspec.json.decode(call.arguments)
        yield {"type": "tool_use", "id": call.id, "name": call.tool, "input": arguments}


class _AnthropicUsage(Struct):
    input_tokens: TokenCount | None = None
    cache_creation_input_tokens: TokenCount | None = None
    cache_read_input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None


class _AnthropicMessage(Struct):
    usage: _AnthropicUsage | None = None


class _AnthropicPart(Struct):
    """A content block, or a change to one or to the message."""

    type: str = ""
    text: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    partial_json: str = ""
    stop_reason: str | None = None


class _AnthropicEvent(Struct):
    type: str = ""
    index: int = 0
    message: _AnthropicMessage = field(default_factory=_AnthropicMessage)
    content_block: _AnthropicPart = field(default_factory=_AnthropicPart)
    delta: _AnthropicPart = field(default_factory=_AnthropicPart)
    usage: _AnthropicUsage | None = None
    error: Any = None


def take(data: str, draft: ReplyBuilder) -> bool:
    event = msgspec.json.decode(data, type=_AnthropicEvent)
    if event.error:
        raise stream_error(event.error)
    if usage := event.usage or event.message.usage:
        _take_usage(usage, draft)
    block, delta = event.content_block, event.delta
    draft.say(block.text or delta.text)
    if block.type == "tool_use":
        given = msgspec.json.encode(block.input or {}).decode()
        draft.begin(event.index, PartialCall(block.id or "", block.name, otherwise=given))
    draft.extend(event.index, delta.partial_json)
    if delta.stop_reason == "refusal":
        raise ModelError("it refused to answer")
    draft.is_cut_off |= delta.stop_reason in ("max_tokens", "model_context_window_exceeded")
    draft.is_whole = event.type == "message_stop"
    return draft.is_whole


def _take_usage(usage: _AnthropicUsage, draft: ReplyBuilder) -> None:
    """Each count is a total so far. `input_tokens` leaves out what the cache read or wrote."""
    cached = max(usage.cache_read_input_tokens or 0, draft.usage.cached_tokens)
    whole = (usage.input_tokens or 0) + (usage.cache_creation_input_tokens or 0) + cached
    draft.usage = evolve(
        draft.usage,
        input_tokens=max(whole, draft.usage.input_tokens),
        output_tokens=max(usage.output_tokens or 0, draft.usage.output_tokens),
        cached_tokens=cached,
    )
