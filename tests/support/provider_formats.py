"""Each provider's wire format, for endpoints.py: what it refuses, and the events it sends."""

import base64
import json
import re

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")


def sse_event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def pieces(text):
    """Cut text into the pieces in which it is streamed."""
    size = max(5, len(text) // 8)
    return [text[at : at + size] for at in range(0, len(text), size)]


def check_tools(body, tools, refused):
    """Check `tools`, as (name, schema) pairs. No schema may have a `refused` key at its top."""
    assert body.get("tools") != [], "tools may not be empty"
    assert tools or "tool_choice" not in body, "tool_choice needs tools"
    assert len(dict(tools)) == len(tools), "tool names must be unique"
    for name, schema in tools:
        assert NAME.fullmatch(name), f"bad tool name {name}"
        assert schema.get("type") == "object", f"{name}: the schema's type must be object"
        assert not refused & schema.keys(), f"{name}: none of {refused} at the top level"


def check_image(mime_type, data):
    assert mime_type in IMAGE_TYPES, f"unsupported image type {mime_type}"
    assert base64.b64decode(data, validate=True), "an empty image"


class OpenAI:
    """Chat Completions, with the stricter rules of compatible servers that use chat templates."""

    root = "/v1"
    path = "/v1/chat/completions"
    id_prefix = "call_"

    def check(self, body, headers):
        assert body["model"]
        assert body["stream"] is True
        assert body["stream_options"] == {"include_usage": True}
        assert body.get("tool_choice", "auto") in ("auto", "none")
        assert body["messages"], "messages may not be empty"
        assert all(tool["type"] == "function" for tool in body.get("tools", ()))
        functions = [tool["function"] for tool in body.get("tools", ())]
        tools = [(function["name"], function["parameters"]) for function in functions]
        check_tools(body, tools, {"oneOf", "anyOf", "allOf", "enum", "not"})
        assert all("properties" in schema for _, schema in tools), "a schema has no properties"
        waiting, last = [], None
        for message in body["messages"]:
            role, content = message["role"], message.get("content")
            if role == "tool":
                assert message["tool_call_id"] in waiting, "a tool message answers no call"
                assert isinstance(content, str), "a tool message holds only text"
                waiting.remove(message["tool_call_id"])
            else:
                assert role in ("user", "assistant") or (role, last) == ("system", None)
                assert not waiting, f"the calls {waiting} have no tool message"
                assert role != last, "roles must alternate"
                assert content or message.get("tool_calls"), "a message has no content"
                waiting = self._check_calls(message)
            for part in content if isinstance(content, list) else ():
                if part["type"] != "text":
                    assert role == "user", "only a user's message holds images"
                    url = part["image_url"]["url"]
                    check_image(*url.removeprefix("data:").split(";base64,"))
            last = role
        assert not waiting, f"the calls {waiting} have no tool message"

    def _check_calls(self, message):
        assert message.get("tool_calls") != [], "tool_calls may not be empty"
        ids = [call["id"] for call in message.get("tool_calls", ())]
        assert len(set(ids)) == len(ids), "call ids must be unique"
        for call in message.get("tool_calls", ()):
            assert call["type"] == "function"
            assert 0 < len(call["id"]) <= 40, "a call id has 1 to 40 characters"
            assert NAME.fullmatch(call["function"]["name"]), "bad function name"
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
        return ids

    def error(self, code, message):
        kind = "server_error" if code >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}

    def chunk(self, delta, finish_reason=None, usage=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        return sse_event({**head, "choices": [] if usage else [choice], "usage": usage})

    def content(self, reply, text, calls):
        yield self.chunk({"role": "assistant", "content": "", "refusal": None})
        for piece in pieces(text):
            yield self.chunk({"content": piece})
        for index, (call_id, tool, arguments) in enumerate(calls):
            opening = {"type": "function", "function": {"name": tool, "arguments": ""}}
            opening |= {"id": call_id} if call_id is not None else {}
            for part in (opening, *({"function": {"arguments": p}} for p in pieces(arguments))):
                yield self.chunk({"tool_calls": [{"index": index, **part}]})

    def ending(self, reply, calls):
        reason = "tool_calls" if calls else "stop"
        yield self.chunk({}, "length" if reply.cut_off else reason)
        usage = {
            "prompt_tokens": reply.input_tokens,
            "completion_tokens": reply.output_tokens,
            "total_tokens": reply.input_tokens + reply.output_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        }
        yield self.chunk(None, usage=usage)
        yield b"data: [DONE]\n\n"


class Anthropic:
    """The Messages API."""

    root = ""
    path = "/v1/messages"
    id_prefix = "toolu_"

    def check(self, body, headers):
        assert headers["anthropic-version"], "the anthropic-version header is required"
        assert body["model"]
        assert body["stream"] is True
        assert body["max_tokens"] >= 1
        assert body.get("tool_choice", {"type": "auto"})["type"] in ("auto", "none")
        tools = [(tool["name"], tool["input_schema"]) for tool in body.get("tools", ())]
        check_tools(body, tools, {"oneOf", "anyOf", "allOf"})
        for key in (key for _, schema in tools for key in schema.get("properties", ())):
            assert re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", key), f"bad property key {key}"
        roles = [message["role"] for message in body["messages"]]
        assert roles == ["user", "assistant"] * (len(roles) // 2) + ["user"], f"roles: {roles}"
        marked = [*body.get("tools", ()), *self._blocks(body.get("system", []))]
        waiting, seen = [], []
        for message in body["messages"]:
            blocks = self._blocks(message["content"])
            assert blocks, "a message has no content"
            answered = [block.get("tool_use_id") for block in blocks[: len(waiting)]]
            assert set(answered) == set(waiting), f"results of {waiting} must come first"
            assert all(block["type"] != "tool_result" for block in blocks[len(waiting) :])
            waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
            assert not waiting or message["role"] == "assistant"
            seen += waiting
            marked += blocks
        assert len(set(seen)) == len(seen), "tool_use ids must be unique"
        assert sum("cache_control" in block for block in marked) <= 4, "too many breakpoints"

    def _blocks(self, content):
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for block in blocks:
            match block["type"]:
                case "text":
                    assert block["text"].strip(), "a text block is blank"
                case "image":
                    check_image(block["source"]["media_type"], block["source"]["data"])
                case "tool_use":
                    assert NAME.fullmatch(block["id"]), "bad tool_use id"
                    assert NAME.fullmatch(block["name"]), "bad tool_use name"
                    assert isinstance(block["input"], dict), "input must be an object"
                case kind:
                    assert kind == "tool_result", f"unknown block {kind}"
                    inner = self._blocks(block.get("content", []))
                    if block.get("is_error"):
                        assert {part["type"] for part in inner} == {"text"}, "an error is text"
        return blocks

    def error(self, code, message):
        kinds = {401: "authentication", 429: "rate_limit", 500: "api", 529: "overloaded"}
        kind = f"{kinds.get(code, 'invalid_request')}_error"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def content(self, reply, text, calls):
        written = (reply.input_tokens - reply.cached_tokens) // 2
        usage = {
            "input_tokens": reply.input_tokens - reply.cached_tokens - written,
            "cache_creation_input_tokens": written,
            "cache_read_input_tokens": reply.cached_tokens,
            "output_tokens": 1,
        }
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m"}
        message |= {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield sse_event({"type": "message_start", "message": message})
        yield sse_event({"type": "ping"})
        blocks = [({"type": "text", "text": ""}, "text_delta", "text", text)] if text else []
        for call_id, tool, arguments in calls:
            block = {"type": "tool_use", "name": tool, "input": {}}
            block |= {"id": call_id} if call_id is not None else {}
            written = "" if arguments == "{}" else arguments
            blocks.append((block, "input_json_delta", "partial_json", written))
        for index, (block, kind, key, full_text) in enumerate(blocks):
            yield sse_event({"type": "content_block_start", "index": index, "content_block": block})
            for piece in pieces(full_text) or [""]:
                delta = {"type": kind, key: piece}
                yield sse_event({"type": "content_block_delta", "index": index, "delta": delta})
            yield sse_event({"type": "content_block_stop", "index": index})

    def ending(self, reply, calls):
        reason = "tool_use" if calls else "end_turn"
        delta = {"stop_reason": "max_tokens" if reply.cut_off else reason, "stop_sequence": None}
        usage = {"output_tokens": reply.output_tokens}
        yield sse_event({"type": "message_delta", "delta": delta, "usage": usage})
        yield sse_event({"type": "message_stop"})


PROVIDER_FORMATS = {"openai": OpenAI(), "anthropic": Anthropic()}
