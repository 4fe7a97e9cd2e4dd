"""Put any history into the form that every provider accepts. Pure.

One malformed message would get every later request refused, and a history holds what other
providers, a confused model and plugins wrote. What becomes of a message never depends on later
turns, so the prefix of the request stays the same.
"""

import base64
import re
from collections.abc import Container, Iterable, Iterator

import msgspec
from attrs import evolve

from supervisor.agent.models.interface import ModelRequest
from supervisor.agent.utf8 import replace_surrogates
from supervisor.extproto.values import Image, Message, ToolUse
from supervisor.text import NestingMeter

# The `source` of a message that the next request will not repeat.
PASSING = "\0passing"
# Anthropic's alphabet, and OpenAI's length.
CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
MAX_IMAGE_BYTES = 5 * 1024 * 1024
# The SDKs walk a request by recursion.
MAX_DEPTH = 64

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


def normalise_request(request: ModelRequest, refused: Container[Image] = ()) -> ModelRequest:
    """Its messages begin with a user's, and do not end with an assistant's. None is blank.

    Each call has an id of its own and an object for arguments, and its result follows at once.
    """
    kept = len(request.messages) - request.passing
    messages = [
        _cleaned(message, refused, PASSING if at >= kept else "")
        for at, message in enumerate(request.messages)
    ]
    messages = [message for message in _paired(messages) if message.text or message.calls]
    if not messages or messages[0].role != "user":
        messages.insert(0, Message("user", "(The conversation begins.)"))
    if messages[-1].role == "assistant":
        messages.append(Message("user", "(Go on.)", source=PASSING))
    kept = next((at for at, m in enumerate(messages) if m.source == PASSING), len(messages))
    system = _text(request.system)
    return evolve(request, system=system, messages=tuple(messages), passing=len(messages) - kept)


def _paired(messages: Iterable[Message]) -> Iterator[Message]:
    used: set[str] = set()
    waiting: list[tuple[str, ToolUse]] = []
    held: list[Message] = []

    def settle() -> Iterator[Message]:
        for _, call in waiting:
            yield Message("tool", "(This call has no result.)", call_id=call.id, is_error=True)
        yield from held
        waiting.clear()
        held.clear()

    for message in messages:
        if message.role == "assistant":
            yield from settle()
            waiting += [(call.id, _call(call, used)) for call in message.calls]
            yield evolve(message, calls=tuple(call for _, call in waiting))
        elif message.role == "user":
            held.append(message)
        elif pair := next((pair for pair in waiting if pair[0] == message.call_id), None):
            waiting.remove(pair)
            yield evolve(message, call_id=pair[1].id)
        else:
            held.append(evolve(message, role="user", text=f"(A tool's result:)\n{message.text}"))
    yield from settle()


def _call(call: ToolUse, used: set[str]) -> ToolUse:
    call_id = call.id if CALL_ID.fullmatch(call.id) else f"call_{len(used)}"
    number = len(used)
    while call_id in used:
        call_id, number = f"call_{number}", number + 1
    used.add(call_id)
    tool = re.sub(r"[^A-Za-z0-9_-]", "_", call.tool[:64]) or "_"
    return ToolUse(call_id, tool, _arguments(_text(call.arguments) or "{}"))


def _arguments(text: str) -> str:
    try:
        if NestingMeter().feed(text.encode()) <= MAX_DEPTH:
            msgspec.json.decode(text, type=dict)
            return text
    except msgspec.DecodeError:
        pass
    return msgspec.json.encode({"invalid_arguments": text}).decode()


def _cleaned(message: Message, refused: Container[Image], source: str) -> Message:
    # Neither provider takes an image from the assistant, and Anthropic takes none in an error.
    may_show = message.role != "assistant" and not message.is_error
    images = [shown for i in message.images if may_show and i not in refused for shown in _image(i)]
    text = _text(message.text)
    if left_out := len(message.images) - len(images):
        text = f"{text}\n({left_out} image(s) could not be shown.)".lstrip()
    if not text and (images or message.role == "tool"):
        text = "(See the image.)" if images else "(No output.)"
    calls = message.calls if message.role == "assistant" else ()
    return evolve(message, text=text, calls=calls, images=tuple(images), source=source)


def _image(image: Image) -> list[Image]:
    """Under the type that its bytes have, since a wrong label is refused."""
    if len(image.data) > MAX_IMAGE_BYTES:
        return []
    try:
        content = base64.b64decode(image.data, validate=True)
    except ValueError:
        return []
    return [
        Image(kind, image.data) for kind, start in _SIGNATURES.items() if re.match(start, content)
    ]


def _text(text: str) -> str:
    return replace_surrogates(text) if text.strip() else ""
