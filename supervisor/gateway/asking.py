"""Put a question to the client's user by elicitation, in either era."""

import hashlib
import os

import trio
from msgspec import Raw, Struct

from supervisor.ipc import Error, Lost, parse
from supervisor.kernel import Call
from supervisor.kernel.approval import PATIENCE

METHOD = "elicitation/create"
KEY = "plugsup_approval"
MAX_OPEN = 1024


class _Modes(Struct):
    form: Raw = Raw()
    url: Raw = Raw()


class _Capabilities(Struct):
    elicitation: _Modes | None = None


class _Answer(Struct):
    action: str


def can_ask(capabilities: Raw) -> bool:
    found = parse(capabilities, _Capabilities)
    modes = None if isinstance(found, Error) else found.elicitation
    return modes is not None and (bool(modes.form) or not modes.url)


def form(question: str) -> dict[str, object]:
    """It has no fields: accepting it is the yes."""
    return {"message": question, "requestedSchema": {"type": "object", "properties": {}}}


def read_answer(reply: Raw | Error | Lost) -> bool | None:
    answer = parse(reply, _Answer) if isinstance(reply, Raw) else None
    return answer.action == "accept" if isinstance(answer, _Answer) else None


class OpenQuestions:
    """A modern client gets the question as a result, and repeats the call with the answer.

    An answer counts once, for a while, and only for the very call that the question showed.
    """

    def __init__(self) -> None:
        self._open: dict[str, tuple[bytes, float]] = {}

    def put(self, call: Call, question: str) -> dict[str, object]:
        if len(self._open) >= MAX_OPEN:
            del self._open[next(iter(self._open))]
        ticket = os.urandom(16).hex()
        self._open[ticket] = _digest(call), trio.current_time() + PATIENCE
        requests = {KEY: {"method": METHOD, "params": {"mode": "form", **form(question)}}}
        return {"resultType": "input_required", "inputRequests": requests, "requestState": ticket}

    def answer(self, call: Call, ticket: str | None, responses: dict[str, Raw]) -> bool | None:
        asked, expires = self._open.pop(ticket or "", (b"", 0))
        if asked != _digest(call) or trio.current_time() > expires or KEY not in responses:
            return None
        return read_answer(responses[KEY])


def _digest(call: Call) -> bytes:
    return hashlib.sha256(f"{call.tool}\0".encode() + bytes(call.arguments)).digest()
