"""Turn a tool's result into what the model is shown: text and images, within limits."""

from attrs import evolve
from msgspec import Raw, Struct

from supervisor.agent.models.normalise import MAX_IMAGE_BYTES
from supervisor.agent.utf8 import truncate_middle
from supervisor.extproto.values import Image, Message
from supervisor.ipc import Error, parse
from supervisor.kernel.model.calls import ToolResult, text_block
from supervisor.settings import MIB
from supervisor.text import has_more_values, printable

MAX_IMAGES = 8
MAX_VALUES = 200_000
MAX_REPLACEMENT_BYTES = MIB


class _EmbeddedResource(Struct):
    """The resource in a content block. `text` is None if it is binary."""

    uri: str = ""
    text: str | None = None


class _ResultBlock(Struct, rename="camel"):
    """One content block of a result, of any type."""

    type: str = ""
    text: str = ""
    data: str = ""
    mime_type: str | None = None
    uri: str = ""
    resource: _EmbeddedResource | None = None


class _ResultContent(Struct):
    """A result, with its blocks left undecoded until their values have been counted."""

    content: Raw = Raw(b"[]")


def to_message(call_id: str, result: ToolResult, limit: int) -> Message:
    """The result as a message of the history.

    A tool's own result has been through `shorten` already. One that an extension has put in its
    place has not, and may be as long as MAX_REPLACEMENT_BYTES.
    """
    text, images = _text_and_images(result)
    text = truncate_middle(text, max(limit, MAX_REPLACEMENT_BYTES))
    return Message("tool", text, call_id=call_id, is_error=result.is_error, images=images)


def shorten(result: ToolResult, limit: int) -> ToolResult:
    """The result with its text cut to `limit` bytes, or the same result if that fits."""
    if len(result.raw) <= limit:
        return result
    text, images = _text_and_images(result)
    if (short := truncate_middle(text, limit)) == text:
        return result
    if result.is_error:
        return evolve(ToolResult.failure(short), is_lost=result.is_lost)
    shown = ({"type": "image", "mimeType": image.mime_type, "data": image.data} for image in images)
    return ToolResult.of(text_block(short), *shown)


def _text_and_images(result: ToolResult) -> tuple[str, tuple[Image, ...]]:
    """A result's text and images. The text has a note for each block that can't be shown."""
    parsed = parse(result.raw, _ResultContent)
    if not isinstance(parsed, Error) and has_more_values(bytes(parsed.content), MAX_VALUES):
        return f"(The result has over {MAX_VALUES} values, and is not shown.)", ()
    blocks = parsed if isinstance(parsed, Error) else parse(parsed.content, list[_ResultBlock])
    if isinstance(blocks, Error):
        return f"(The result is malformed: {printable(blocks.message, 200)})", ()
    texts: list[str] = []
    images: list[Image] = []
    room = MAX_IMAGE_BYTES
    for block in blocks:
        if block.type == "text":
            texts.append(block.text)
        elif block.resource and block.resource.text is not None:
            texts.append(block.resource.text)
        elif block.type == "image" and len(images) < MAX_IMAGES and len(block.data) <= room:
            images.append(Image(printable(block.mime_type or "", 100), block.data))
            room -= len(block.data)
        else:
            what = f"{block.type} {(block.resource or block).uri}".strip()
            texts.append(f"(Not shown: {printable(what, 500)})")
    if not any(texts) and (structured := bytes(result.summary.structured_content)):
        texts = [structured.decode(errors="replace")]
    return "\n".join(texts), tuple(images)
