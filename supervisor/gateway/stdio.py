"""The stdio front: one session on our own stdin and stdout."""

import os
import uuid
from contextlib import ExitStack

import trio
from msgspec import Struct

from supervisor.gateway.session import Session
from supervisor.ipc import (
    INTERNAL_ERROR,
    Caps,
    Error,
    Id,
    Notification,
    Peer,
    Request,
    Unreadable,
    Wire,
    parse,
)
from supervisor.kernel import Caller, Kernel

# How long requests may still take after the end of input, as when they were piped in.
DRAIN_SECONDS = 5.0


class _Cancellation(Struct, rename="camel"):
    request_id: Id


class _Front:
    def __init__(self, kernel: Kernel, wire: Wire) -> None:
        limits = kernel.limits
        caps = Caps(limits.message_bytes, limits.nesting, limits.calls_in_flight)
        self.peer = Peer(wire, self, caps, wire.room)
        caller = Caller("stdio", uuid.uuid4().hex, kernel.workspace)
        self.session = Session(kernel, caller, self.peer)
        self.listening: set[Id] = set()
        self._events = kernel.events

    async def on_request(self, request: Request) -> object:
        if request.method == "subscriptions/listen":
            self.listening.add(request.id)
        try:
            return await self.session.answer(request)
        except Exception as bug:  # It costs the client one request, not the connection.
            self._events.emit("notice", message=f"{request.method} failed in plugsup: {bug!r}")
            return Error(INTERNAL_ERROR, "plugsup failed on this request; see its stderr")
        finally:
            self.listening.discard(request.id)

    def on_notification(self, notification: Notification) -> None:
        if notification.method == "notifications/cancelled":
            cancellation = parse(notification.params, _Cancellation)
            if not isinstance(cancellation, Error):
                self.peer.cancel(cancellation.request_id)

    def on_noise(self, noise: Unreadable) -> None:
        self.peer.reply(noise.id if noise.is_request else None, noise.error)

    def on_abandon(self, id: Id) -> None:
        self.peer.notify("notifications/cancelled", {"requestId": id})


async def serve_stdio(kernel: Kernel) -> None:
    """Serve until the client closes either pipe."""
    with ExitStack() as restore:
        for fd in (0, 1):  # A terminal shares this flag with the shell.
            restore.callback(os.set_blocking, fd, os.get_blocking(fd))
        wire = Wire(0, 1, kernel.limits.backlog_bytes, kernel.budget, kernel.intake)
        restore.callback(wire.abandon)
        front = _Front(kernel, wire)
        async with trio.open_nursery() as nursery:

            async def write() -> None:
                await wire.pump()
                nursery.cancel_scope.cancel()

            nursery.start_soon(write)
            nursery.start_soon(front.session.announce_changes)
            async with trio.open_nursery() as requests:
                await front.peer.read(requests)
                await trio.lowlevel.checkpoint()
                for id in front.listening:
                    front.peer.cancel(id)
                requests.cancel_scope.relative_deadline = DRAIN_SECONDS
            nursery.cancel_scope.cancel()
        with trio.move_on_after(DRAIN_SECONDS):
            await wire.flush()
