"""A tool's result as the model is shown it. Pure."""

from msgspec import Raw, Struct, structs

from supervisor.agent.models.history import MAX_IMAGE_BYTES
from supervisor.agent.utf8 import truncate_middle
from supervisor.extproto.values import Image, Message
from supervisor.ipc import Error, parse
from supervisor.kernel.model.calls import ToolResult, text_block
from supervisor.text import has_more_values, printable

MAX_IMAGES = 8
MAX_VALUES = 200_000
# For a text that an extension has put in a result's place, and which the usual limit spares.
MAX_REPLACEMENT_BYTES = 1024 * 1024


class _EmbeddedResource(Struct):
    uri: str = ""
    text: str | None = None


class _ResultBlock(Struct, rename="camel"):
    type: str = ""
    text: str = ""
    data: str = ""
    mime_type: str | None = None
    uri: str = ""
    resource: _EmbeddedResource | None = None


class _ResultContent(Struct):
    content: Raw = Raw(b"[]")


def to_message(call_id: str, result: ToolResult, limit: int) -> Message:
    text, images = _read(result)
    text = truncate_middle(text, max(limit, MAX_REPLACEMENT_BYTES))
    return Message("tool", text, call_id=call_id, is_error=result.is_error, images=images)


def shorten(result: ToolResult, limit: int) -> ToolResult:
    if len(result.raw) <= limit:
        return result
    text, images = _read(result)
    if (short := truncate_middle(text, limit)) == text:
        return result
    if result.is_error:
        return structs.replace(ToolResult.failure(short), is_lost=result.is_lost)
    shown = ({"type": "image", "mimeType": each.mime_type, "data": each.data} for each in images)
    return ToolResult.of(text_block(short), *shown)


def _read(result: ToolResult) -> tuple[str, tuple[Image, ...]]:
    found = parse(result.raw, _ResultContent)
    if not isinstance(found, Error) and has_more_values(bytes(found.content), MAX_VALUES):
        return f"(The result has over {MAX_VALUES} values, and is not shown.)", ()
    blocks = found if isinstance(found, Error) else parse(found.content, list[_ResultBlock])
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
    if not any(texts) and (structured := bytes(result.outline.structured_content)):
        texts = [structured.decode(errors="replace")]
    return "\n".join(texts), tuple(images)
