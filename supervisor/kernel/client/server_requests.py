"""Find the client that a child's question or log message is meant for."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import trio
from msgspec import Raw, Struct

from supervisor.ipc import INTERNAL_ERROR, Deadline, Error, Request, parse
from supervisor.kernel.client.permissions import ANSWER_TIMEOUT, ROOTS, ClientPermissions
from supervisor.kernel.model.calls import Call, Caller, Client, Progress, Question
from supervisor.kernel.model.protocol import LEVELS
from supervisor.kernel.secrets.masking import Mask

AMBIGUOUS = Error(INTERNAL_ERROR, "several clients are calling, so it is not known whom to ask")
UNASKED = Error(INTERNAL_ERROR, "no client is calling that could be asked")
UNANSWERED = Error(INTERNAL_ERROR, f"the client did not answer within {ANSWER_TIMEOUT} s")


class PendingCall(Struct):
    """A request that a child is working on."""

    call: Call
    deadline: Deadline
    timeout: float
    # Neither progress nor questions extend it beyond this.
    ceiling: float
    open_questions: int = 0

    def extend(self) -> None:
        seconds = self.timeout + ANSWER_TIMEOUT * bool(self.open_questions)
        self.deadline.at = min(trio.current_time() + seconds, self.ceiling)

    def report(self, progress: Progress) -> None:
        self.extend()
        if self.call.on_progress:
            self.call.on_progress(progress)


class ClientDirectory(Protocol):
    """A child's place among the clients."""

    @property
    def leave(self) -> ClientPermissions: ...

    def audience(self) -> dict[Caller, Client]:
        """The clients that it serves, of those that can be reached between their requests."""

    def asked_for_roots(self, caller: Caller | None) -> str | None:
        """Keep it to one workspace from now on. Return that, if it is granted."""


class _LogParams(Struct):
    level: str


class ServerRequestRouter:
    """A legacy child does not say which call it speaks of, so that is told from who is calling."""

    def __init__(
        self,
        post: ClientDirectory,
        flights: dict[int, PendingCall],
        mask: Mask,
        rearm: Callable[[], None],
    ) -> None:
        self._post = post
        self._flights = flights
        self._mask = mask
        self._rearm = rearm
        # The child may go on with a call that was given up, and speak of it, until these times.
        self._abandoned: dict[Caller, float] = {}

    def note_abandoned(self, flight: PendingCall) -> None:
        self._abandoned[flight.call.caller] = trio.current_time() + flight.timeout
        self._suspects()

    def _suspects(self) -> set[Caller]:
        """Everyone whom the child may be working for."""
        now = trio.current_time()
        self._abandoned = {
            caller: until for caller, until in self._abandoned.items() if until > now
        }
        return {*self._abandoned, *(flight.call.caller for flight in self._flights.values())}

    async def answer(self, request: Request) -> object:
        flights = list(self._flights.values())
        is_ambiguous = len(self._suspects()) > 1
        call = flights[-1].call if flights and not is_ambiguous else None
        client = call.client if call else None
        if request.method == ROOTS:
            workspace = self._post.asked_for_roots(call.caller if call else None)
            # Clients of one workspace may differ in their roots, but hardly do.
            if not (is_ambiguous or (client and "roots" in client.capabilities)):
                able = [c for c in self._post.audience().values() if "roots" in c.capabilities]
                if not able:
                    return {"roots": [{"uri": Path(workspace).as_uri()}] if workspace else []}
                client = able[-1]
        if not client:
            return AMBIGUOUS if is_ambiguous else UNASKED
        params = self._mask.json(request.params) if self._mask else request.params
        question = self._post.leave.check_request(
            request.method, params or Raw(b"0"), client.capabilities
        )
        if isinstance(question, Error):
            return question
        try:
            self._hold(flights, 1)
            answers = await ask_client(client, {"question": question})
        finally:
            self._hold(flights, -1)
        return answers if isinstance(answers, Error) else answers["question"]

    def pass_on(self, method: str, params: Raw) -> bool:
        """Send a notification to whom it concerns, and say whether anyone took it."""
        suspects, clients = self._suspects(), list[Client | None]()
        if len(suspects) == 1 and self._flights:
            clients = [next(reversed(self._flights.values())).call.client]
        elif not suspects:
            # It speaks of no call. That is still not for the clients of several workspaces.
            audience = self._post.audience()
            is_private = len({caller.workspace for caller in audience}) == 1
            clients = [*audience.values()] if is_private else []
        if method == "notifications/message":
            log = parse(params, _LogParams)
            if isinstance(log, Error) or log.level not in LEVELS:
                return False
            wanted = LEVELS[: LEVELS.index(log.level) + 1]
            clients = [each for each in clients if each and each.log_level in wanted]
        if masked := self._mask.json(params) if self._mask else params:
            for client in filter(None, clients):
                client.notify(method, masked)
        return any(clients)

    def _hold(self, flights: list[PendingCall], change: int) -> None:
        """The time that a person takes does not count against a call."""
        for flight in flights:
            flight.open_questions += change
            flight.extend()
        self._rearm()


async def ask_client(
    client: Client, questions: Mapping[str, Question]
) -> Mapping[str, Raw] | Error:
    with trio.move_on_after(ANSWER_TIMEOUT):
        return await client.ask(questions)
    return UNANSWERED
