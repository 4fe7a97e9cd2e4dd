"""The `WireFormat` of OpenAI's chat completions, and of the servers that imitate them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from types import ModuleType
from typing import Any

import msgspec
from attrs import evolve
from msgspec import Struct

from supervisor.agent.models.failures import stream_error
from supervisor.agent.models.interface import ModelError, ModelRequest
from supervisor.agent.models.normalise import flatten_tool
from supervisor.agent.models.reply_builder import PartialCall, ReplyBuilder, TokenCount
from supervisor.extproto.values import Message, ToolUse, Usage


def send(sdk: ModuleType, options: dict[str, Any], model: str, request: ModelRequest) -> Any:
    """See `WireFormat.send`."""
    system = [{"role": "system", "content": request.system}] if request.system else []
    body: dict[str, Any] = {"messages": [*system, *_encode_messages(request.messages)]}
    if request.tools:
        functions = (flatten_tool(tool, "parameters") for tool in request.tools)
        body["tools"] = [{"type": "function", "function": function} for function in functions]
        if not request.may_call:
            body["tool_choice"] = "none"
    if request.max_tokens:
        body["max_completion_tokens"] = request.max_tokens
    completions = sdk.AsyncOpenAI(**options).chat.completions.with_streaming_response
    body["stream_options"] = {"include_usage": True}
    return completions.create(model=model, stream=True, **body)


def _encode_call(call: ToolUse) -> dict[str, Any]:
    function = {"name": call.tool, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _encode_messages(messages: Iterable[Message]) -> Iterator[dict[str, Any]]:
    """Encode the messages. Neighbours with one role are joined, as many chat templates demand."""
    for role, group in groupby(_with_images_moved(messages), lambda message: message.role):
        neighbours = list(group)
        if role == "tool":
            for result in neighbours:
                text = f"Error: {result.text}" if result.is_error else result.text
                yield {"role": role, "tool_call_id": result.call_id, "content": text}
        elif calls := [_encode_call(call) for message in neighbours for call in message.calls]:
            yield {"role": role, "content": _encode_content(neighbours), "tool_calls": calls}
        else:
            yield {"role": role, "content": _encode_content(neighbours)}


def _with_images_moved(messages: Iterable[Message]) -> Iterator[Message]:
    """Repeat the images of tool results in user messages, after the last of those results.

    Only a user's message can hold an image, and none may come between the results.
    """
    for role, group in groupby(messages, lambda message: message.role):
        neighbours = list(group)
        yield from neighbours
        for result in neighbours:
            if role == "tool" and result.images:
                yield evolve(result, role="user", text=f"(From the result of {result.call_id}:)")


def _encode_content(messages: Sequence[Message]) -> str | list[dict[str, Any]]:
    if not any(message.images for message in messages):
        return "\n\n".join(message.text for message in messages if message.text)
    parts: list[dict[str, Any]] = []
    for message in messages:
        parts.append({"type": "text", "text": message.text})
        for image in message.images:
            url = f"data:{image.mime_type};base64,{image.data}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


class _ChatFunction(Struct):
    """A piece of a tool call's name and arguments."""

    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _ChatToolCall(Struct):
    """A piece of the tool call at `index`."""

    index: int | None = None
    id: str | None = None
    function: _ChatFunction | None = None


class _ChatDelta(Struct):
    """What one event adds to the reply."""

    content: str | None = None
    refusal: str | None = None
    tool_calls: list[_ChatToolCall] | None = None


class _ChatChoice(Struct):
    """One of the alternative replies. We ask for only one."""

    delta: _ChatDelta | None = None
    finish_reason: str | None = None


class _ChatTokenDetails(Struct):
    """The breakdown of the input tokens."""

    cached_tokens: TokenCount | None = None


class _ChatUsage(Struct):
    """The token counts of the whole request."""

    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    prompt_tokens_details: _ChatTokenDetails | None = None


class _ChatChunk(Struct):
    """The data of one streamed event."""

    choices: list[_ChatChoice] | None = None
    usage: _ChatUsage | None = None
    error: Any = None


def read_event(data: str, reply: ReplyBuilder) -> bool:
    """See `WireFormat.read_event`."""
    if data.strip() == "[DONE]":
        return True
    chunk = msgspec.json.decode(data, type=_ChatChunk)
    if chunk.error:
        raise stream_error(chunk.error)
    if usage := chunk.usage:
        cached = (usage.prompt_tokens_details or _ChatTokenDetails()).cached_tokens
        reply.usage = Usage(usage.prompt_tokens or 0, usage.completion_tokens or 0, cached or 0)
    for choice in (chunk.choices or [])[:1]:
        delta = choice.delta or _ChatDelta()
        reply.add_text(delta.content or delta.refusal or "")
        for call in delta.tool_calls or ():
            _read_call(call, reply)
        if choice.finish_reason == "content_filter":
            raise ModelError("its provider's content filter stopped the reply")
        if choice.finish_reason in ("error", "abort"):
            raise stream_error(choice.finish_reason)
        if choice.finish_reason:
            reply.is_complete, reply.is_cut_off = True, choice.finish_reason == "length"
    return False


def _read_call(call: _ChatToolCall, reply: ReplyBuilder) -> None:
    index, function = call.index or 0, call.function or _ChatFunction()
    arguments = function.arguments
    text = msgspec.json.encode(arguments).decode() if isinstance(arguments, dict) else arguments
    current = reply.open_calls.get(index)
    if current is None or (function.name and _begins_new_call(current, call.id, text or "")):
        reply.begin_call(index, PartialCall(call.id or "", function.name or ""))
    elif function.name and not current.tool:
        reply.set_tool(index, function.name)
    reply.add_arguments(index, text or "")


def _begins_new_call(current: PartialCall, call_id: str | None, arguments: str) -> bool:
    """Whether a piece that names a tool begins a new call, and does not continue `current`.

    Some servers give every call the index 0, and some repeat the name with every piece.
    """
    if call_id and current.id and call_id != current.id:
        return True
    return bool(current.pieces) and current.pieces[-1].endswith("}") and arguments.startswith("{")
