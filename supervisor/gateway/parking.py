"""Questions for a modern client, which takes no request of ours.

It gets them as an `input_required` result, and repeats its request with the answers. Meanwhile
the work is parked: it goes on in a task of its own, and is never begun a second time.
"""

import hashlib
import math
import os
from collections.abc import Awaitable, Callable, Mapping

import trio
from msgspec import Raw, Struct, field

from supervisor.gateway.clients import ClientChannel
from supervisor.ipc import INTERNAL_ERROR, INVALID_PARAMS, Error, parse
from supervisor.kernel import ANSWER_TIMEOUT
from supervisor.kernel.model.calls import Question
from supervisor.kernel.model.events import Notifier

TICKET_PREFIX = "plugsup-"
MAX_PARKED = 64

UNKNOWN_TICKET = Error(
    INVALID_PARAMS,
    "this requestState is not known: it was used, has expired, or is another request's or daemon's",
)
_ENDED = Error(INTERNAL_ERROR, "the client's request has ended")


class _QuestionRound(Struct, eq=False):
    questions: Mapping[str, Question]
    answers: dict[str, Raw] = field(default_factory=dict)


class ModernClient(Struct, eq=False):
    """For one request, over all of its rounds. `channel` is None between them."""

    channel: ClientChannel | None
    capabilities: Mapping[str, Raw]
    log_level: str | None
    progress_token: Raw | None
    asked: list[_QuestionRound] = field(default_factory=list)
    outcome: object = None
    stirred: Notifier = field(default_factory=Notifier)
    working: trio.CancelScope = field(default_factory=trio.CancelScope)
    is_over: bool = False

    def notify(self, method: str, params: object) -> None:
        if self.channel and method != "notifications/elicitation/complete":
            self.channel.notify(method, params, droppable=True)

    async def ask(self, questions: Mapping[str, Question]) -> Mapping[str, Raw] | Error:
        self.asked.append(asked := _QuestionRound(questions))
        self.stirred.notify()
        try:
            while asked in self.asked and not self.is_over:
                await self.stirred.wait()
            return _ENDED if asked in self.asked else asked.answers
        finally:
            self.asked = [each for each in self.asked if each is not asked]


class _ParkedRequest(Struct):
    client: ModernClient
    posed: _QuestionRound
    # Of the request, so that an answer counts only for the very call that the question showed.
    digest: bytes


class ParkedRequests:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._parked: dict[str, _ParkedRequest] = {}

    async def begin(
        self, client: ModernClient, request: bytes, work: Callable[[], Awaitable[object]]
    ) -> object:
        self._nursery.start_soon(self._work, client, work)
        return await self._attend(client, request)

    async def resume(
        self, ticket: str, responses: Raw, request: bytes, channel: ClientChannel, token: Raw | None
    ) -> object:
        parked = self._parked.get(ticket)
        if not parked or parked.digest != hashlib.sha256(request).digest():
            return UNKNOWN_TICKET
        del self._parked[ticket]
        client, posed = parked.client, parked.posed
        client.channel, client.progress_token, client.working.deadline = channel, token, math.inf
        found = parse(responses, dict[str, Raw])
        given = {} if isinstance(found, Error) else found
        posed.answers |= {key: given[key] for key in posed.questions if key in given}
        if posed.answers.keys() == posed.questions.keys() and posed in client.asked:
            client.asked.remove(posed)
            client.stirred.notify()
        return await self._attend(client, request)

    async def _attend(self, client: ModernClient, request: bytes) -> object:
        """Wait for a question or the end. If the client gives up, so does the work."""
        try:
            while not (client.asked or client.outcome is not None):
                await client.stirred.wait()
        except trio.Cancelled:
            client.working.cancel()
            raise
        client.channel = None
        if not client.asked:
            client.working.cancel()
            return client.outcome
        if len(self._parked) >= MAX_PARKED:
            self._parked.pop(next(iter(self._parked))).client.working.cancel()
        ticket, posed = TICKET_PREFIX + os.urandom(16).hex(), client.asked[0]
        self._parked[ticket] = _ParkedRequest(client, posed, hashlib.sha256(request).digest())
        client.working.relative_deadline = ANSWER_TIMEOUT
        unanswered = {k: each for k, each in posed.questions.items() if k not in posed.answers}
        return {"resultType": "input_required", "inputRequests": unanswered, "requestState": ticket}

    async def _work(self, client: ModernClient, work: Callable[[], Awaitable[object]]) -> None:
        try:
            with client.working:
                try:
                    client.outcome = await work()
                except Exception as bug:  # It costs the client one request, not its session.
                    client.outcome = Error(INTERNAL_ERROR, f"plugsup failed: {type(bug).__name__}")
                client.stirred.notify()
                await trio.sleep_forever()  # Until the outcome is collected.
        finally:
            client.is_over = True
            client.outcome = _ENDED if client.outcome is None else client.outcome
            client.stirred.notify()
            self._parked = {
                t: each for t, each in self._parked.items() if each.client is not client
            }
