"""One client on a pair of pipes or a socket, as lines of JSON."""

import os
import uuid
from contextlib import ExitStack
from typing import NoReturn

import msgspec
import trio
from msgspec import Raw, Struct

from supervisor.gateway.session import GatewaySession
from supervisor.ipc import (
    INTERNAL_ERROR,
    OVER_BUDGET,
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
from supervisor.kernel import Caller, Kernel

# How long requests may still take after the end of input, as when they were piped in.
DRAIN_SECONDS = 5.0
MAX_HELD_NOTIFICATIONS = 1024


class _CancelledParams(Struct, rename="camel"):
    request_id: Id


class _LineConnection:
    def __init__(self, kernel: Kernel, wire: Wire, caller: Caller) -> None:
        limits = kernel.limits
        caps = PeerLimits(limits.message_bytes, limits.nesting, limits.calls_in_flight)
        self.peer = Peer(wire, self, caps, wire.send_valve)
        self.session = GatewaySession(kernel, caller, self)
        self.listening: set[Id] = set()
        self._wire = wire
        self._kernel = kernel
        self._holds_children = wire.send_valve is kernel.intake
        self._held: dict[tuple[str, bytes], None] = {}
        self._holding = trio.Event()

    def notify(self, method: str, params: object, *, droppable: bool = False) -> None:
        """Changes that come while the client is behind are told once each, afterwards."""
        if droppable or not (self._wire.send_valve.is_shut or self._held):
            self.peer.notify(method, params, droppable=droppable)
        elif len(self._held) < MAX_HELD_NOTIFICATIONS:
            self._held[method, msgspec.json.encode(params)] = None
            self._holding.set()

    async def request(self, method: str, params: object) -> Raw | Error | NoReply:
        return await self.peer.request(method, params)

    async def release_held(self) -> NoReturn:
        while True:
            await self._holding.wait()
            await self._wire.send_valve.wait()
            held, self._held, self._holding = self._held, {}, trio.Event()
            for method, params in held:
                self.peer.notify(method, Raw(params))

    async def on_request(self, request: Request) -> object:
        if request.method == "subscriptions/listen":
            self.listening.add(request.id)
        try:
            outcome = await self.session.answer(request)
        except Exception as bug:  # It costs the client one request, not the connection.
            self._kernel.report_bug(request.method, bug)
            return Error(INTERNAL_ERROR, "plugsup failed on this request; see its log")
        finally:
            self.listening.discard(request.id)
        # Where children go on while a client is behind, its replies would pile up without end.
        if self._wire.send_valve.is_shut and not self._holds_children:
            outcome = (
                outcome if isinstance(outcome, Raw | Error) else Raw(msgspec.json.encode(outcome))
            )
            size = (
                len(outcome.message) + len(outcome.data)
                if isinstance(outcome, Error)
                else len(outcome)
            )
            if not self._wire.budget.allows(size):
                return Error(INTERNAL_ERROR, f"The reply was dropped, unread: {OVER_BUDGET}")
        return outcome

    def on_notification(self, notification: Notification) -> None:
        if notification.method != "notifications/cancelled":
            self.session.hear(notification)
        elif not isinstance(cancellation := parse(notification.params, _CancelledParams), Error):
            self.peer.cancel(cancellation.request_id)

    def on_invalid_message(self, noise: InvalidMessage) -> None:
        self.peer.reply(noise.id if noise.is_request else None, noise.error)

    def on_abandon(self, id: Id) -> None:
        self.peer.notify("notifications/cancelled", {"requestId": id})


async def serve_stdio(kernel: Kernel) -> None:
    with ExitStack() as restore:
        for fd in (0, 1):  # A terminal shares this flag with the shell.
            restore.callback(os.set_blocking, fd, os.get_blocking(fd))
        caller = Caller("stdio", uuid.uuid4().hex, kernel.workspace)
        await serve_connection(kernel, 0, 1, caller, is_only_client=True)


async def serve_connection(
    kernel: Kernel, read_fd: int, write_fd: int, caller: Caller, *, is_only_client: bool = False
) -> None:
    """Serve until the client closes either way. A kernel's only client may hold up its children."""
    budget, room = kernel.share_of_budget(), Valve()
    if is_only_client:
        budget, room = kernel.budget, kernel.intake
    wire = Wire(read_fd, write_fd, kernel.limits.backlog_bytes, budget, room)
    front = _LineConnection(kernel, wire, caller)
    try:
        async with trio.open_nursery() as nursery:

            async def write() -> None:
                await wire.pump()
                nursery.cancel_scope.cancel()

            nursery.start_soon(write)
            nursery.start_soon(front.release_held)
            await nursery.start(front.session.run)
            async with trio.open_nursery() as requests:
                await front.peer.read(requests)
                await trio.lowlevel.checkpoint()
                for id in front.listening:
                    front.peer.cancel(id)
                requests.cancel_scope.relative_deadline = DRAIN_SECONDS
            nursery.cancel_scope.cancel()
        with trio.move_on_after(DRAIN_SECONDS):
            await wire.flush()
    finally:
        front.peer.close("the client has gone")
