"""Stores a large tool result with the host, and leaves a preview in its place.

The model can then read the rest, page by page, with the tool `read_spill`.
"""

import json

from plugsup import Extension, Refused

PAGE_BYTES = 8192
# A smaller preview would hardly hold its notice.
MIN_LIMIT = 256
PAGE_HEADING_BYTES = 96
GAP = "\n[...]\n"
# The second is for when the user has given this plugin's tools a prefix.
OWN_TOOL_PATTERNS = ["read_spill", "*__read_spill"]

ext = Extension(
    options={
        "max_inline_bytes": {"type": "integer", "minimum": MIN_LIMIT, "maximum": 2**31},
        "exclude_tools": {
            "type": "array",
            "items": {"type": "string", "minLength": 1, "maxLength": 128},
            "maxItems": 64 - len(OWN_TOOL_PATTERNS),
            "default": [],
        },
    }
)


def inline_limit(run):
    """The most bytes that a result may have without being spilled."""
    return run.options.get("max_inline_bytes", run.info["limits"]["max_tool_result_len"])


@ext.begin_run
def begin(run):
    if "blobs/save" not in run.info["services"] or inline_limit(run) < MIN_LIMIT:
        run.decline()
    exclude = OWN_TOOL_PATTERNS + run.options["exclude_tools"]
    run.wants["tool_interceptor"] = {"min_result_bytes": inline_limit(run), "exclude": exclude}


@ext.on("tool_interceptor")
def spill(run, event):
    if event["is_error"]:
        return None
    texts, media = split_content(event["result"])
    # Media alone never spill: as pages of base64, no model could look at them.
    if len("\n".join(texts).encode()) <= inline_limit(run):
        return None
    full_text = "\n".join(texts + [as_json(block) for block in media])
    try:
        locator = run.ask("blobs/save", text=full_text)["locator"]
    except Refused as error:
        print(f"a result of {event['call']['tool']} was cut, not stored: {error}")
        return {"result": preview(full_text, inline_limit(run), "They could not be stored.")}
    hint = f'Read them with read_spill(locator="{locator}", offset={{offset}}).'
    return {"result": preview(full_text, inline_limit(run), hint), "result_ref": locator}


def split_content(result):
    """Split a tool result into what a model would read as text, and the blocks that hold base64."""
    texts, media = [], []
    content = result.get("content")
    for block in content if isinstance(content, list) else []:
        if not isinstance(block, dict):
            texts.append(as_json(block))
        elif block.get("type") == "text" and isinstance(block.get("text"), str):
            texts.append(block["text"])
        elif block.get("type") in ("image", "audio") or is_binary(block.get("resource")):
            media.append(block)
        else:
            texts.append(as_json(block))
    structured = result.get("structuredContent")
    if structured is not None and not any(is_same_data(text, structured) for text in texts):
        texts.append(as_json(structured))
    return texts, media


def is_binary(resource):
    return isinstance(resource, dict) and "blob" in resource


def is_same_data(text, structured):
    """Whether a text repeats `structuredContent`, which may wrap a bare value as `result`."""
    if structured == {"result": text}:
        return True
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return structured in (value, {"result": value})


def as_json(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def preview(full_text, limit, hint):
    """Return a notice, and the text's head and tail, within `limit` bytes.

    The notice comes first, so that it survives if the preview is cut again.
    """
    data = full_text.encode()

    def notice(omitted, offset):
        rest = hint.replace("{offset}", str(offset))
        return f"[{omitted} of this result's {len(data)} bytes are left out. {rest}]\n"

    room = max(0, limit - len(notice(len(data), len(data)).encode()) - len(GAP))
    head = data[: room * 2 // 3].decode(errors="ignore")
    tail = data[len(data) - room // 3 :].decode(errors="ignore")
    offset = len(head.encode())
    return notice(len(data) - offset - len(tail.encode()), offset) + head + GAP + tail


@ext.tool(
    "Read a page of a tool result that was too large to show whole.",
    {
        "locator": {"type": "string", "description": "From the notice on the result."},
        "offset": {"type": "integer", "minimum": 0, "description": "In bytes; by default 0."},
        "limit": {"type": "integer", "minimum": 1, "description": "In bytes; at most 8192."},
    },
    self_gated=True,
    parallel=True,
    annotations={"readOnlyHint": True},
)
def read_spill(run, locator, offset=0, limit=PAGE_BYTES):
    # The loop would cut the middle out of a page that is over its limit.
    room = run.info["limits"]["max_tool_result_len"] - PAGE_HEADING_BYTES
    limit = min(limit, PAGE_BYTES, room if room > 0 else PAGE_BYTES)
    # Four bytes hold any character, so every page makes headway.
    page = run.ask("blobs/read", locator=locator, offset=offset, limit=max(limit, 4))
    after = "the end" if page["end"] >= page["size"] else f"next offset {page['end']}"
    return f"[bytes {page['start']}-{page['end']} of {page['size']}; {after}]\n{page['text']}"


ext.serve()
