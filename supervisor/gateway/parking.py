"""Questions for a modern client, to which a server may send no request.

The client gets them as an `input_required` result, and repeats its request with the answers.
Meanwhile the call is *parked*: it goes on in a task of its own, and is never begun a second time.
The result's `requestState` is a *ticket*, by which the repeated request finds the parked call.
"""

import math
import os
from collections.abc import Awaitable, Callable, Mapping
from hashlib import sha256

import trio
from msgspec import Raw, Struct

from supervisor.gateway.clients import ClientChannel
from supervisor.ipc import INTERNAL_ERROR, INVALID_PARAMS, Error, members_of
from supervisor.kernel import ANSWER_TIMEOUT
from supervisor.kernel.model.calls import Question
from supervisor.kernel.model.events import Notifier

TICKET_PREFIX = "plugsup-"
MAX_PARKED = 64

UNKNOWN_TICKET = Error(
    INVALID_PARAMS,
    "this requestState is not known: it was used, has expired, or is another request's or daemon's",
)
BUG_ERROR = Error(INTERNAL_ERROR, "plugsup failed on this request; see its log")
_ENDED = Error(INTERNAL_ERROR, "the client's request has ended")
_Work = Callable[[], Awaitable[object]]


class _QuestionRound(Struct, eq=False):
    """Questions that are asked together, and the answers so far. `number` counts the rounds."""

    number: int
    questions: Mapping[str, Question]
    answers: dict[str, Raw] = {}


class ModernClient:
    """A modern client as the kernel sees it during one call, however often the request is repeated.

    `channel` is None while the call is parked. `changed` tells of every change to `unanswered`,
    `outcome` and `is_over`. Once `is_task`, the call goes on after its request has been answered.
    """

    def __init__(self, channel: ClientChannel, capabilities: dict[str, Raw], log_level: str | None):
        self.channel: ClientChannel | None = channel
        self.capabilities, self.log_level = capabilities, log_level
        self.progress_token: Raw | None = None
        self.unanswered: list[_QuestionRound] = []
        self.outcome: object = None
        self.is_over = False
        self.changed = Notifier()
        self.work = trio.CancelScope()
        self.is_task = False
        self._rounds = 0

    def notify(self, method: str, params: object) -> None:
        if self.channel and method != "notifications/elicitation/complete":
            self.channel.notify(method, params, droppable=True)

    async def ask(self, questions: Mapping[str, Question]) -> Mapping[str, Raw] | Error:
        self._rounds += 1
        self.unanswered.append(asked := _QuestionRound(self._rounds, questions))
        self.changed.notify()
        try:
            while asked in self.unanswered and not self.is_over:
                await self.changed.wait()
            return _ENDED if asked in self.unanswered else asked.answers
        finally:
            self.unanswered = [other for other in self.unanswered if other is not asked]

    def take_answers(self, asked: _QuestionRound, given: Mapping[str, Raw]) -> None:
        asked.answers |= {key: given[key] for key in asked.questions if key in given}
        if asked.answers.keys() == asked.questions.keys() and asked in self.unanswered:
            self.unanswered.remove(asked)
            self.changed.notify()

    def answer_with_task(self, created: object) -> None:
        """Make `created` the reply to the call's request, unless that has had its task."""
        if not self.is_task:
            self.is_task, self.outcome = True, created
            self.changed.notify()


class _ParkedRequest(Struct):
    """A call that waits for the answers to `asked`.

    `digest` identifies its request, so that an answer counts only for the call that was shown.
    """

    client: ModernClient
    asked: _QuestionRound
    digest: bytes


class ParkedRequests:
    """One session's calls that may be parked. At MAX_PARKED the oldest parked call is cancelled."""

    def __init__(self, nursery: trio.Nursery, report_bug: Callable[[str, Exception], None]) -> None:
        self._nursery = nursery
        self._report_bug = report_bug
        self._parked: dict[str, _ParkedRequest] = {}

    async def begin(self, client: ModernClient, call_key: bytes, work: _Work) -> object:
        """Start `work` in its own task. Return its outcome, or its first questions."""
        self._nursery.start_soon(self._run, client, work)
        return await self._next_result(client, call_key)

    async def resume(
        self, ticket: str, call_key: bytes, answers: Raw, channel: ClientChannel, token: Raw | None
    ) -> object:
        """Give a parked call its answers. `channel` and `token` are the repeated request's."""
        parked = self._parked.get(ticket)
        if not parked or parked.digest != sha256(call_key).digest():
            return UNKNOWN_TICKET
        del self._parked[ticket]
        client = parked.client
        client.channel, client.progress_token, client.work.deadline = channel, token, math.inf
        client.take_answers(parked.asked, members_of(answers))
        return await self._next_result(client, call_key)

    async def _next_result(self, client: ModernClient, call_key: bytes) -> object:
        """Wait for the call's outcome, or park it at a question. Cancelling cancels the call."""
        try:
            while not client.unanswered and client.outcome is None:
                await client.changed.wait()
        except trio.Cancelled:
            client.work.cancel()
            raise
        client.channel = None
        if client.is_task:
            return client.outcome
        if not client.unanswered:
            client.work.cancel()
            return client.outcome
        if len(self._parked) >= MAX_PARKED:
            self._parked.pop(next(iter(self._parked))).client.work.cancel()
        ticket, asked = TICKET_PREFIX + os.urandom(16).hex(), client.unanswered[0]
        self._parked[ticket] = _ParkedRequest(client, asked, sha256(call_key).digest())
        client.work.relative_deadline = ANSWER_TIMEOUT
        questions = {key: q for key, q in asked.questions.items() if key not in asked.answers}
        return {"resultType": "input_required", "inputRequests": questions, "requestState": ticket}

    async def _run(self, client: ModernClient, work: _Work) -> None:
        try:
            with client.work:
                try:
                    client.outcome = await work()
                except Exception as bug:  # It costs the client one request, not its session.
                    self._report_bug("a client's call", bug)
                    client.outcome = BUG_ERROR
                client.changed.notify()
                await trio.sleep_forever()  # Until the outcome is collected.
        finally:
            client.is_over = True
            client.outcome = _ENDED if client.outcome is None else client.outcome
            client.changed.notify()
            self._parked = {t: p for t, p in self._parked.items() if p.client is not client}
