"""The MCP client for one process: requests, and what the child says meanwhile."""

import math
from collections.abc import Awaitable, Callable, Mapping

import trio
from msgspec import Raw, Struct, field

from supervisor.ipc import (
    Deadline,
    Error,
    Id,
    InvalidMessage,
    NoReply,
    Notification,
    Peer,
    PeerLimits,
    Request,
    Valve,
    Wire,
    parse,
)
from supervisor.kernel.client.handshake import Era, Negotiated, negotiate
from supervisor.kernel.client.output import ChildOutput
from supervisor.kernel.client.server_requests import (
    ClientDirectory,
    PendingCall,
    ServerRequestRouter,
)
from supervisor.kernel.client.subscriptions import RELISTEN_SECONDS, ResourceSubscriptions
from supervisor.kernel.model.calls import Progress
from supervisor.kernel.model.events import Notifier
from supervisor.kernel.model.protocol import (
    CAPABILITIES_KEY,
    LIST_CHANGED,
    LOG_LEVEL_KEY,
    MODERN_META,
)
from supervisor.kernel.model.rate import RateCounter
from supervisor.kernel.secrets.placeholders import ProcessSecrets

MAX_NOTIFICATION_BYTES = 64 * 1024
NOTIFICATIONS_A_SECOND = 1000

# A deadline, and the signs of life counted when it was set.
_NO_DOUBT = math.inf, -1
_UNMASKABLE = NoReply("its reply is withheld: it holds a secret, and is too large to mask.", True)


class _ProgressParams(Progress, frozen=True):
    token: int = field(name="progressToken", default=0)


class _AcknowledgedFilter(Struct, rename="camel"):
    resource_subscriptions: list[str] = []


class _NotificationParams(Struct, rename="camel"):
    uri: str = ""
    request_id: Id | None = None
    notifications: _AcknowledgedFilter = field(default_factory=_AcknowledgedFilter)


class ChildConnection(Struct, frozen=True):
    """What joins us to one process."""

    wire: Wire
    caps: PeerLimits
    intake: Valve
    output: ChildOutput
    secrets: ProcessSecrets


class McpClient:
    def __init__(self, line: ChildConnection, post: ClientDirectory) -> None:
        secrets = line.secrets
        self.peer = Peer(line.wire, self, line.caps, line.intake)
        self.negotiated: Negotiated | None = None
        self.is_modern = False
        self.has_answered_a_call = False
        # Set when the child says that one of its lists changed.
        self.lists_changed = trio.Event()
        self.subscriptions = ResourceSubscriptions(self.query)
        self.secrets = secrets
        self._post = post
        self._output = line.output
        self._send: Callable[[str, object, Deadline], Awaitable[Raw | Error | NoReply]]
        self._send = self.peer.request
        self._flights: dict[int, PendingCall] = {}
        self._liaison = ServerRequestRouter(
            post, self._flights, secrets.mask, self.peer.recheck_deadlines
        )
        self._doubt = _NO_DOUBT
        self._doubted = Notifier()
        self._last_token = 0
        self._signs_heard = 0
        self._rate = RateCounter()

    @property
    def is_busy(self) -> bool:
        return bool(self._flights or self.subscriptions)

    async def open(self, remembered: Era | None) -> Negotiated | str:
        outcome = await negotiate(self, remembered, self._post.leave.declared)
        if isinstance(outcome, str):
            return self.secrets.mask.text(outcome)
        self.negotiated, self.is_modern = outcome, outcome.era == "modern"
        return outcome

    async def after_handshake(self) -> None:
        """Have the child say all that it has to say. What a client wants is picked out here."""
        assert self.negotiated
        if self.is_modern and self.negotiated.announces:
            wanted = {f"{kind}ListChanged": True for kind in self.negotiated.announces}
            # A server may end the stream in good order, and its lists go on changing.
            while isinstance(await self.query("subscriptions/listen", notifications=wanted), Raw):
                await trio.sleep(RELISTEN_SECONDS)
                self.lists_changed.set()
        elif not self.is_modern and "logging" in self.negotiated.capabilities:
            await self.query("logging/setLevel", level="debug")

    async def call(
        self, method: str, params: Mapping[str, object], flight: PendingCall
    ) -> Raw | Error | NoReply:
        """A request on a caller's behalf. The result is masked."""
        call, mask = flight.call, self.secrets.mask
        # A token even if the caller wants no progress, since progress extends the timeout.
        token = self._last_token = self._last_token + 1
        meta: dict[str, object] = {**call.meta, "progressToken": token}
        params = {**params, "_meta": meta}
        if self.is_modern:
            meta |= MODERN_META
            params |= call.resumption or {}
            if client := call.client:
                meta[CAPABILITIES_KEY] = self._post.leave.passed_on(client.capabilities)
                meta |= {LOG_LEVEL_KEY: client.log_level} if client.log_level else {}
        if mask and method == "tools/call":
            params["arguments"] = self.secrets.fill_arguments(call.arguments)
        self._flights[token] = flight
        try:
            reply = await self._send(method, params, flight.deadline)
        finally:
            del self._flights[token]
        if isinstance(reply, Raw):
            self.has_answered_a_call = True
            return (mask.json(reply) or _UNMASKABLE) if mask else reply
        return self._masked(reply)

    async def query(self, method: str, **params: object) -> Raw | Error | NoReply:
        """A request of our own, in the child's era."""
        return await self.request(
            method, params | ({"_meta": MODERN_META} if self.is_modern else {})
        )

    async def request(self, method: str, params: object) -> Raw | Error | NoReply:
        """An error is masked here, a result by whoever reads it."""
        reply = await self.peer.request(method, params)
        return reply if isinstance(reply, Raw) else self._masked(reply)

    def notify(self, method: str, params: object) -> None:
        self.peer.notify(method, params, droppable=True)

    def note_unanswered(self, flight: PendingCall) -> None:
        """Note a call that ended unanswered. One that was cancelled has its deadline ahead."""
        self._liaison.note_abandoned(flight)
        self.expect_activity_by(flight.deadline.at)

    def expect_activity_by(self, deadline: float) -> None:
        earlier, signs = self._doubt
        self._doubt = min(deadline, earlier) if signs == self._signs else deadline, self._signs
        self._doubted.notify()

    async def wait_for_silence(self) -> None:
        """Return when such a call's deadline has passed, with nothing heard since it ended."""
        while True:
            with trio.move_on_at(self._doubt[0]):
                await self._doubted.wait()
                continue
            (_, signs), self._doubt = self._doubt, _NO_DOUBT
            if signs == self._signs:
                return

    async def probe(self, seconds: float) -> bool:
        """Probe with `tools/list`: unlike `ping`, both eras have it and no server ignores it."""
        before = self._signs
        with trio.move_on_after(seconds):
            await self.query("tools/list")
        return self._signs != before

    async def on_request(self, request: Request) -> object:
        return {} if request.method == "ping" else await self._liaison.answer(request)

    def on_notification(self, notification: Notification) -> None:
        method, params = notification.method, notification.params
        if method in LIST_CHANGED.values():
            self.lists_changed.set()
        elif len(params) > MAX_NOTIFICATION_BYTES:
            return
        elif method == "notifications/progress":
            self._on_progress(params)
        elif self._rate.count() > NOTIFICATIONS_A_SECOND:
            return
        elif method in ("notifications/message", "notifications/elicitation/complete"):
            if not self._liaison.pass_on(method, params):
                self._output.add_log(self.secrets.mask.json(params))
        elif isinstance(note := parse(params, _NotificationParams), Error):
            return
        elif method == "notifications/resources/updated":
            self.subscriptions.updated(self.secrets.mask.text(note.uri))
        elif method == "notifications/subscriptions/acknowledged":
            self.subscriptions.acknowledged(note.notifications.resource_subscriptions)
        elif method == "notifications/cancelled" and note.request_id is not None:
            self.peer.cancel(note.request_id)

    def on_invalid_message(self, noise: InvalidMessage) -> None:
        self._output.add_noise(noise.head)

    def on_abandon(self, id: Id) -> None:
        if self.negotiated:  # A handshake may not be cancelled.
            self.peer.notify("notifications/cancelled", {"requestId": id})

    def _on_progress(self, params: Raw) -> None:
        note = parse(params, _ProgressParams)
        if not isinstance(note, Error) and (flight := self._flights.get(note.token)):
            self._signs_heard += 1
            if self._rate.count() <= NOTIFICATIONS_A_SECOND:
                message = note.message and self.secrets.mask.text(note.message)
                flight.report(Progress(note.progress, note.total, message))

    def _masked(self, failure: Error | NoReply) -> Error | NoReply:
        if isinstance(failure, NoReply) or not (mask := self.secrets.mask):
            return failure
        data = mask.json(failure.data) if failure.data else None
        return Error(failure.code, mask.text(failure.message), data or Raw())

    @property
    def _signs(self) -> int:
        return self.peer.replies_received + self._signs_heard
