"""The way back to a client, and a client of the legacy era, which takes requests of ours."""

import os
from collections.abc import Mapping
from typing import Protocol

from msgspec import Raw, Struct

from supervisor.ipc import INTERNAL_ERROR, Error, NoReply, parse
from supervisor.kernel import CAPABILITY_BY_METHOD, ELICIT
from supervisor.kernel.model.calls import Client, Question

APPROVAL = "plugsup_approval"


class ClientChannel(Protocol):
    def notify(self, method: str, params: object, *, droppable: bool = False) -> None: ...

    async def request(self, method: str, params: object) -> Raw | Error | NoReply: ...


class _ApprovalAnswer(Struct):
    action: str


def usable_capabilities(capabilities: Raw) -> dict[str, Raw]:
    """Of all that a client declares, what a child may use."""
    found = parse(capabilities, dict[str, Raw])
    declared = {} if isinstance(found, Error) else found
    names = (name for name in CAPABILITY_BY_METHOD.values() if name in declared)
    return {name: Raw(bytes(declared[name])) for name in names if bytes(declared[name])[:1] == b"{"}


async def approve(client: Client, text: str) -> bool | None:
    """A form with no fields: accepting it is the yes."""
    form = {"message": text, "requestedSchema": {"type": "object", "properties": {}}}
    answers = await client.ask({APPROVAL: Question(ELICIT, form)})
    answer = answers if isinstance(answers, Error) else parse(answers[APPROVAL], _ApprovalAnswer)
    return None if isinstance(answer, Error) else answer.action == "accept"


class LegacyClient(Struct, frozen=True):
    channel: ClientChannel
    capabilities: Mapping[str, Raw]
    log_level: str | None

    def notify(self, method: str, params: object) -> None:
        self.channel.notify(method, params, droppable=True)

    async def ask(self, questions: Mapping[str, Question]) -> Mapping[str, Raw] | Error:
        answers = {}
        for key, question in questions.items():
            params = dict(question.params)
            if question.method == ELICIT and params.get("mode") == Raw(b'"url"'):
                params.setdefault("elicitationId", os.urandom(8).hex())  # Only this era has it.
            reply = await self.channel.request(question.method, params)
            if not isinstance(reply, Raw):
                return Error(INTERNAL_ERROR, reply.reason) if isinstance(reply, NoReply) else reply
            answers[key] = reply
        return answers
