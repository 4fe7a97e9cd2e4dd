"""Ask the user to approve a call, for a tool that policy marks `ask`."""

import itertools
from contextlib import suppress
from typing import Literal, TypeAlias

import msgspec
import trio
from msgspec import Raw

from supervisor.ipc import Error, parse
from supervisor.kernel.client.permissions import ANSWER_TIMEOUT
from supervisor.kernel.model.calls import Call
from supervisor.kernel.secrets.placeholders import secrets_named_in_arguments
from supervisor.text import has_more_values, printable

SHOWN_ARGUMENTS = 30
SHOWN_LENGTH = 500
DECODED_VALUES = 1000

Decision: TypeAlias = Literal["approved", "declined", "unanswered", "nobody-to-ask"]

REFUSAL_REASONS: dict[Decision, str] = {
    "declined": "the user declined it, or their client did so for them (tools.ask)",
    "unanswered": "it needs the user's approval, and no answer came",
    "nobody-to-ask": "it needs the user's approval (tools.ask), and this client cannot ask for it",
}


async def seek_approval(call: Call) -> Decision:
    if call.ask is None:
        return "nobody-to-ask"
    answer = None
    with trio.move_on_after(ANSWER_TIMEOUT):
        answer = await call.ask(approval_question(call))
    if answer is None:
        return "unanswered"
    return "approved" if answer is True else "declined"


def approval_question(call: Call) -> str:
    """The text to show. Each argument has one line, so that a long one cannot hide another."""
    members = parse(call.arguments, dict[str, Raw])
    arguments = {"arguments": call.arguments} if isinstance(members, Error) else members
    action = "run with these arguments" if arguments else "run"
    lines = [f"Allow {call.tool} to {action}?"]
    for name, raw in itertools.islice(arguments.items(), SHOWN_ARGUMENTS):
        value = _shown(raw)
        hidden = len(value) - SHOWN_LENGTH
        rest = f" ({hidden} more characters)" if hidden > 0 else ""
        lines.append(f"{printable(name, 80)}: {printable(value, SHOWN_LENGTH)}{rest}")
    if len(arguments) > SHOWN_ARGUMENTS:
        lines.append(f"({len(arguments) - SHOWN_ARGUMENTS} more arguments)")
    if secrets := sorted(set(secrets_named_in_arguments(call.arguments))):
        lines.append(f"The tool will receive these secrets: {', '.join(secrets)}")
    return "\n".join(lines)


def _shown(raw: Raw) -> str:
    """A value as JSON without needless escapes, which could disguise an address."""
    if not has_more_values(bytes(raw), DECODED_VALUES):
        with suppress(ValueError):
            return msgspec.json.encode(msgspec.json.decode(raw)).decode()
    return bytes(raw).decode()
