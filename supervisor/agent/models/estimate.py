"""Usage for a model that reports none, so that budgets and compaction still have a measure."""

import json

from supervisor.agent.models.seam import ModelRequest
from supervisor.points.values import Message, Usage

_CHARACTERS_PER_TOKEN = 4


def estimate_usage(request: ModelRequest, answer: Message) -> Usage:
    preamble = Message("user", request.system + json.dumps(request.tools, default=dict))
    return Usage(_tokens(preamble, *request.messages), _tokens(answer))


def _tokens(*messages: Message) -> int:
    size = sum(
        len(message.text) + sum(len(call.tool) + len(call.arguments) for call in message.calls)
        for message in messages
    )
    return size // _CHARACTERS_PER_TOKEN + len(messages)
