"""OpenAI's chat completions, as OpenAI and the servers that imitate it speak them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from itertools import groupby
from types import ModuleType
from typing import Any

import msgspec
from attrs import evolve
from msgspec import Struct

from supervisor.agent.models.draft import Count, Draft, OpenCall
from supervisor.agent.models.failures import interruption
from supervisor.agent.models.seam import ModelError, ModelRequest
from supervisor.agent.models.tools import offer
from supervisor.points.values import Message, Usage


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
            for o in map(offer, request.tools)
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


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(Struct):
    content: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: Count | None = None


class _Usage(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


def take(data: str, draft: Draft) -> bool:
    if data.strip() == "[DONE]":
        return True
    chunk = msgspec.json.decode(data, type=_Chunk)
    if chunk.error:
        raise interruption(chunk.error)
    if usage := chunk.usage:
        cached = (usage.prompt_tokens_details or _Details()).cached_tokens
        draft.usage = Usage(usage.prompt_tokens or 0, usage.completion_tokens or 0, cached or 0)
    for choice in (chunk.choices or [])[:1]:
        delta = choice.delta or _Delta()
        draft.say(delta.content or delta.refusal or "")
        for call in delta.tool_calls or ():
            _take_call(call, draft)
        if choice.finish_reason == "content_filter":
            raise ModelError("its provider's content filter stopped the reply")
        if choice.finish_reason in ("error", "abort"):
            raise interruption(choice.finish_reason)
        if choice.finish_reason:
            draft.is_whole, draft.is_cut_off = True, choice.finish_reason == "length"
    return False


def _take_call(call: _Call, draft: Draft) -> None:
    index, function = call.index or 0, call.function or _Function()
    arguments = function.arguments
    text = msgspec.json.encode(arguments).decode() if isinstance(arguments, dict) else arguments
    known = draft.open.get(index)
    if known is None or (function.name and _is_another(known, call.id, text or "")):
        draft.begin(index, OpenCall(call.id or "", function.name or ""))
    elif function.name and not known.tool:
        draft.name(index, function.name)
    draft.extend(index, text or "")


def _is_another(known: OpenCall, call_id: str | None, arguments: str) -> bool:
    """Some servers give every call the index 0, and some repeat the name with every piece."""
    if call_id and known.id and call_id != known.id:
        return True
    return bool(known.pieces) and known.pieces[-1].endswith("}") and arguments.startswith("{")
