"""OpenAI's chat completions, as OpenAI and the servers that imitate it speak them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from itertools import groupby
from types import ModuleType
from typing import Any

import msgspec
from attrs import evolve
from msgspec import Struct

from supervisor.agent.models.failures import stream_error
from supervisor.agent.models.interface import ModelError, ModelRequest
from supervisor.agent.models.reply_builder import PartialCall, ReplyBuilder, TokenCount
from supervisor.agent.models.tools import flatten_tool
from supervisor.extproto.values import Message, Usage


def send(
    sdk: ModuleType, options: dict[str, Any], model: str, request: ModelRequest
) -> AbstractAsyncContextManager[Any]:
    system = [{"role": "system", "content": request.system}] if request.system else []
    body: dict[str, Any] = {"messages": [*system, *_messages(request.messages)]}
    if request.tools:
        body["tools"] = [
            {
                "type": "function",
                "function": {"name": o.name, "description": o.description, "parameters": o.schema},
            }
            for o in map(flatten_tool, request.tools)
        ]
        if not request.may_call:
            body["tool_choice"] = "none"
    if request.max_tokens:
        body["max_completion_tokens"] = request.max_tokens
    completions = sdk.AsyncOpenAI(**options).chat.completions.with_streaming_response
    response: AbstractAsyncContextManager[Any] = completions.create(
        model=model, stream=True, stream_options={"include_usage": True}, **body
    )
    return response


def _messages(messages: Iterable[Message]) -> Iterator[dict[str, Any]]:
    # Many chat templates refuse two messages in a row from the same side.
    for role, group in groupby(_with_images_moved(messages), lambda message: message.role):
        run = list(group)
        if role == "tool":
            for result in run:
                text = f"Error: {result.text}" if result.is_error else result.text
                yield {"role": role, "tool_call_id": result.call_id, "content": text}
            continue
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.tool, "arguments": c.arguments}}
            for message in run
            for c in message.calls
        ]
        yield {"role": role, "content": _content(run)} | ({"tool_calls": calls} if calls else {})


def _with_images_moved(messages: Iterable[Message]) -> Iterator[Message]:
    """Only a user's message can hold an image, and none may come between the results."""
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        yield from run
        for result in run:
            if role == "tool" and result.images:
                yield evolve(result, role="user", text=f"(From the result of {result.call_id}:)")


def _content(run: Sequence[Message]) -> str | list[dict[str, Any]]:
    if not any(message.images for message in run):
        return "\n\n".join(message.text for message in run if message.text)
    parts: list[dict[str, Any]] = []
    for message in run:
        parts.append({"type": "text", "text": message.text})
        for image in message.images:
            url = f"data:{image.mime_type};base64,{image.data}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


class _ChatFunction(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _ChatToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: _ChatFunction | None = None


class _ChatDelta(Struct):
    content: str | None = None
    refusal: str | None = None
    tool_calls: list[_ChatToolCall] | None = None


class _ChatChoice(Struct):
    delta: _ChatDelta | None = None
    finish_reason: str | None = None


class _ChatTokenDetails(Struct):
    cached_tokens: TokenCount | None = None


class _ChatUsage(Struct):
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    prompt_tokens_details: _ChatTokenDetails | None = None


class _ChatChunk(Struct):
    choices: list[_ChatChoice] | None = None
    usage: _ChatUsage | None = None
    error: Any = None


def take(data: str, draft: ReplyBuilder) -> bool:
    if data.strip() == "[DONE]":
        return True
    chunk = msgspec.json.decode(data, type=_ChatChunk)
    if chunk.error:
        raise stream_error(chunk.error)
    if usage := chunk.usage:
        cached = (usage.prompt_tokens_details or _ChatTokenDetails()).cached_tokens
        draft.usage = Usage(usage.prompt_tokens or 0, usage.completion_tokens or 0, cached or 0)
    for choice in (chunk.choices or [])[:1]:
        delta = choice.delta or _ChatDelta()
        draft.say(delta.content or delta.refusal or "")
        for call in delta.tool_calls or ():
            _take_call(call, draft)
        if choice.finish_reason == "content_filter":
            raise ModelError("its provider's content filter stopped the reply")
        if choice.finish_reason in ("error", "abort"):
            raise stream_error(choice.finish_reason)
        if choice.finish_reason:
            draft.is_whole, draft.is_cut_off = True, choice.finish_reason == "length"
    return False


def _take_call(call: _ChatToolCall, draft: ReplyBuilder) -> None:
    index, function = call.index or 0, call.function or _ChatFunction()
    arguments = function.arguments
    text = msgspec.json.encode(arguments).decode() if isinstance(arguments, dict) else arguments
    known = draft.open.get(index)
    if known is None or (function.name and _is_another(known, call.id, text or "")):
        draft.begin(index, PartialCall(call.id or "", function.name or ""))
    elif function.name and not known.tool:
        draft.name(index, function.name)
    draft.extend(index, text or "")


def _is_another(known: PartialCall, call_id: str | None, arguments: str) -> bool:
    """Some servers give every call the index 0, and some repeat the name with every piece."""
    if call_id and known.id and call_id != known.id:
        return True
    return bool(known.pieces) and known.pieces[-1].endswith("}") and arguments.startswith("{")
