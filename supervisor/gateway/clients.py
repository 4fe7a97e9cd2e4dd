"""Messages from the gateway to a client: notifications, questions and requests for approval."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Protocol

from msgspec import Raw, Struct

from supervisor.ipc import INTERNAL_ERROR, Error, NoReply, is_object, members_of, parse, to_raw
from supervisor.kernel import CAPABILITY_BY_METHOD, ELICIT, Ask, can_elicit
from supervisor.kernel.model.calls import Client, Question
from supervisor.kernel.model.protocol import TASKS_EXTENSION, UI_EXTENSION

APPROVAL = "plugsup_approval"
# A client that runs unattended may accept any form that needs no input. So this one has a field
# that is required, and has no default.
_APPROVAL_FORM = {
    "type": "object",
    "properties": {"allow": {"type": "boolean", "title": "Allow this call"}},
    "required": ["allow"],
}


class ClientChannel(Protocol):
    """A way to send to a client. A `droppable` notification is lost if the client is behind."""

    def notify(self, method: str, params: object, *, droppable: bool = False) -> None: ...

    async def request(self, method: str, params: object) -> Raw | Error | NoReply: ...


class _ApprovalFields(Struct):
    """What the user has filled in."""

    allow: bool | None = None


class _ApprovalAnswer(Struct):
    """The result of an elicitation."""

    action: str
    content: _ApprovalFields | None = None


def usable_capabilities(capabilities: Raw) -> dict[str, Raw]:
    """Those of a client's declared capabilities that a child may use."""
    declared = members_of(capabilities)
    names = (name for name in CAPABILITY_BY_METHOD.values() if name in declared)
    usable = {name: declared[name].copy() for name in names if is_object(declared[name])}
    if "extensions" in declared and (ui := members_of(declared["extensions"]).get(UI_EXTENSION)):
        usable["extensions"] = to_raw({UI_EXTENSION: ui})
    return usable


def shows_views(capabilities: Mapping[str, Raw]) -> bool:
    """Whether usable capabilities include MCP Apps, which is the one extension among them."""
    return "extensions" in capabilities


class ModernCapabilities(Struct, frozen=True):
    """What a modern client has `declared` with a request, as read."""

    declared: Raw
    usable: dict[str, Raw]
    has_tasks: bool

    @classmethod
    def of(cls, declared: Raw) -> "ModernCapabilities":
        extensions = members_of(members_of(declared).get("extensions", b""))
        return cls(declared.copy(), usable_capabilities(declared), TASKS_EXTENSION in extensions)


def approver(client: Client) -> Ask | None:
    """The function that asks this client's user to approve a call, if the client can elicit."""
    return partial(_approve, client) if can_elicit(client.capabilities) else None


async def _approve(client: Client, text: str) -> bool | None:
    """Elicit a yes or a no. None if there is neither, as when the form comes back blank."""
    form = {"message": text, "requestedSchema": _APPROVAL_FORM}
    answers = await client.ask({APPROVAL: Question(ELICIT, form)})
    answer = answers if isinstance(answers, Error) else parse(answers[APPROVAL], _ApprovalAnswer)
    if isinstance(answer, Error):
        return None
    if answer.action != "accept":
        return False
    return answer.content.allow if answer.content else None


class LegacyClient(Struct, frozen=True):
    """A legacy client as the kernel sees it. Each question is sent to it as a request."""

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
