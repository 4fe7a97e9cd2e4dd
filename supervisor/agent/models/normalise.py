"""Rewrite any history, and any tool's schema, into a form that every provider accepts.

One malformed message would get every later request refused, and a history holds what other
providers, a confused model and plugins wrote. How a message is rewritten never depends on later
turns, so the prefix of the request stays the same and the provider's cache keeps hitting.

`CALL_ID` is the id that both providers allow: Anthropic's alphabet, and OpenAI's length.
"""

import base64
import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, dropwhile
from typing import Any

import msgspec
from attrs import evolve

from supervisor.agent.models.interface import ModelRequest
from supervisor.agent.utf8 import replace_surrogates
from supervisor.extproto.values import Image, Message, ToolUse
from supervisor.settings import MIB
from supervisor.text import NestingMeter

CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
MAX_IMAGE_BYTES = 5 * MIB
MAX_DEPTH = 64  # How deep a call's arguments may nest. The SDKs walk a request by recursion.

# The `source` that marks a message which the next request will not repeat.
_PASSING = "\0passing"
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}

_BRANCH_KEYWORDS = ("allOf", "anyOf", "oneOf")
_UNSUPPORTED_KEYWORDS = (*_BRANCH_KEYWORDS, "enum", "const", "not", "$ref")


def normalise_request(request: ModelRequest, refused: Container[Image] = ()) -> ModelRequest:
    """The request in a form that keeps to the providers' rules, without the `refused` images.

    The first message is a user's, the last is not an assistant's, and none is blank. Each call
    has a unique id and an object for arguments, and its result follows at once.
    """
    kept = len(request.messages) - request.passing
    messages = [
        _clean_message(message, refused, source=_PASSING if index >= kept else "")
        for index, message in enumerate(request.messages)
    ]
    messages = [message for message in _pair_calls(messages) if message.text or message.calls]
    if not messages or messages[0].role != "user":
        messages.insert(0, Message("user", "(The conversation begins.)"))
    if messages[-1].role == "assistant":
        messages.append(Message("user", "(Go on.)", source=_PASSING))
    passing = len(list(dropwhile(lambda message: message.source != _PASSING, messages)))
    system = _clean_text(request.system)
    return evolve(request, system=system, messages=tuple(messages), passing=passing)


def _pair_calls(messages: Iterable[Message]) -> Iterator[Message]:
    """Put exactly one result after each call, and any user's messages after those results."""
    used_ids: set[str] = set()
    unanswered: list[tuple[str, ToolUse]] = []  # Each call's original id, and its cleaned form.
    deferred: list[Message] = []

    def end_turn() -> Iterator[Message]:
        for _, call in unanswered:
            yield Message("tool", "(This call has no result.)", call_id=call.id, is_error=True)
        yield from deferred
        unanswered.clear()
        deferred.clear()

    for message in messages:
        original_ids = [id for id, _ in unanswered]
        if message.role == "assistant":
            yield from end_turn()
            unanswered += [(call.id, _clean_call(call, used_ids)) for call in message.calls]
            yield evolve(message, calls=tuple(call for _, call in unanswered))
        elif message.role == "user":
            deferred.append(message)
        elif message.call_id in original_ids:
            _, call = unanswered.pop(original_ids.index(message.call_id))
            yield evolve(message, call_id=call.id)
        else:
            text = f"(A tool's result:)\n{message.text}"
            deferred.append(evolve(message, role="user", text=text))
    yield from end_turn()


def _clean_call(call: ToolUse, used_ids: set[str]) -> ToolUse:
    """The call with a legal tool name, and with a legal id that is then added to `used_ids`."""
    call_id, number = call.id, len(used_ids)
    while call_id in used_ids or not CALL_ID.fullmatch(call_id):
        call_id, number = f"call_{number}", number + 1
    used_ids.add(call_id)
    tool = re.sub(r"[^A-Za-z0-9_-]", "_", call.tool[:64]) or "_"
    return ToolUse(call_id, tool, _clean_arguments(_clean_text(call.arguments) or "{}"))


def _clean_arguments(text: str) -> str:
    """The text if it is a JSON object, or else an object that quotes it."""
    with suppress(msgspec.DecodeError):
        if NestingMeter().feed(text.encode()) <= MAX_DEPTH:
            msgspec.json.decode(text, type=dict)
            return text
    return msgspec.json.encode({"invalid_arguments": text}).decode()


def _clean_message(message: Message, refused: Container[Image], source: str) -> Message:
    """The message with a note in place of the images that can't be sent."""
    images: tuple[Image, ...] = ()
    # Neither provider takes an image from the assistant, and Anthropic takes none in an error.
    if message.role != "assistant" and not message.is_error:
        allowed = (image for image in message.images if image not in refused)
        images = tuple(filter(None, map(_clean_image, allowed)))
    text = _clean_text(message.text)
    if left_out := len(message.images) - len(images):
        text = f"{text}\n({left_out} image(s) could not be shown.)".lstrip()
    if not text and (images or message.role == "tool"):
        text = "(See the image.)" if images else "(No output.)"
    calls = message.calls if message.role == "assistant" else ()
    return evolve(message, text=text, calls=calls, images=images, source=source)


def _clean_image(image: Image) -> Image | None:
    """The image under the type that its bytes have, since providers refuse a wrong label.

    Returns None if the image is too large, is not base64 or is of an unsupported type.
    """
    with suppress(ValueError):
        if len(image.data) <= MAX_IMAGE_BYTES:
            content = base64.b64decode(image.data, validate=True)
            for mime_type, signature in _SIGNATURES.items():
                if re.match(signature, content):
                    return Image(mime_type, image.data)
    return None


def _clean_text(text: str) -> str:
    return replace_surrogates(text) if text.strip() else ""


def flatten_tool(
    tool: Mapping[str, Any], schema_key: str, legal_name: str = ".*"
) -> dict[str, Any]:
    """An MCP tool's name and description, and under `schema_key` its schema as a plain object.

    The rules that providers refuse at a schema's top level move into the description, as do the
    properties that don't match the pattern `legal_name`. A call's arguments are still checked
    against the original schema.
    """
    original = _as_object(tool.get("inputSchema"))
    schema = {key: value for key, value in original.items() if key not in _UNSUPPORTED_KEYWORDS}
    removed = {key: value for key, value in original.items() if key in _UNSUPPORTED_KEYWORDS}
    properties: dict[str, Any] = {}
    for subschema in _subschemas(original):
        for name, value in _as_object(subschema.get("properties")).items():
            if re.fullmatch(legal_name, name, re.DOTALL):
                properties.setdefault(name, value)
            else:
                removed.setdefault("properties", {})[name] = value
    schema |= {"type": "object", "properties": properties}
    if "properties" in removed:
        schema.pop("additionalProperties", None)
    if not isinstance(schema.get("required", []), list):
        del schema["required"]
    description = text if isinstance(text := tool.get("description"), str) else ""
    if removed:
        description += f"\nThe arguments must also match this JSON Schema: {json.dumps(removed)}"
    return {"name": tool["name"], "description": description.strip(), schema_key: schema}


def _subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schema, its branches, and the definitions that the schema or a branch refers to."""
    lists = (schema[key] for key in _BRANCH_KEYWORDS if isinstance(schema.get(key), list))
    for subschema in map(_as_object, chain([schema], *lists)):
        yield subschema
        match str(subschema.get("$ref")).split("/"):
            case ["#", section, name]:
                yield _as_object(_as_object(schema.get(section)).get(name))


def _as_object(value: object) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {}
