"""Estimate token counts from sizes in bytes, since no one tokenizer fits every model."""

import json

from supervisor.agent.models.interface import ModelRequest
from supervisor.extproto.values import Message, Usage

BYTES_PER_TOKEN = 4
TOKENS_PER_MESSAGE = 4
TOKENS_PER_IMAGE = 1500


def estimate_tokens(*messages: Message) -> int:
    size = overhead = 0
    for message in messages:
        text = message.text + "".join(call.tool + call.arguments for call in message.calls)
        size += len(text.encode(errors="replace"))
        overhead += TOKENS_PER_MESSAGE + TOKENS_PER_IMAGE * len(message.images)
    return size // BYTES_PER_TOKEN + overhead


def estimate_usage(request: ModelRequest, answer: Message) -> Usage:
    """The usage of a model that reports none, so that budgets and compaction still work."""
    prefix = Message("user", request.system + json.dumps(request.tools, default=dict))
    return Usage(estimate_tokens(prefix, *request.messages), estimate_tokens(answer))
