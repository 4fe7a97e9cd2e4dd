"""Tokens, estimated from bytes, since no tokenizer is every model's. Pure."""

import json

from supervisor.agent.models.interface import ModelRequest
from supervisor.extproto.values import Message, Usage

BYTES_PER_TOKEN = 4
IMAGE_TOKENS = 1500


def estimate_tokens(*messages: Message) -> int:
    texts = (text for m in messages for text in (m.text, *(c.tool + c.arguments for c in m.calls)))
    size = sum(len(text.encode(errors="replace")) for text in texts) // BYTES_PER_TOKEN
    return size + sum(4 + IMAGE_TOKENS * len(each.images) for each in messages)


def estimate_usage(request: ModelRequest, answer: Message) -> Usage:
    """For a model that reports none, so that budgets and compaction still have a measure."""
    preamble = Message("user", request.system + json.dumps(request.tools, default=dict))
    return Usage(estimate_tokens(preamble, *request.messages), estimate_tokens(answer))
