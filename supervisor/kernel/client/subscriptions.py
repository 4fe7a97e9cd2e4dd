"""The resources that one process is subscribed to, each once, for any number of listeners."""

import functools
from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio
from msgspec import Raw, Struct, field

from supervisor.ipc import INTERNAL_ERROR, Error, NoReply

# A modern child that has not acknowledged by now is taken to be listening.
ACKNOWLEDGE_SECONDS = 2
RELISTEN_SECONDS = 2

Listener = Callable[[str], None]


class _SharedSubscription(Struct):
    listeners: list[Listener] = field(default_factory=list)
    settled: trio.Event = field(default_factory=trio.Event)
    refusal: Error | None = None
    holding: trio.CancelScope = field(default_factory=trio.CancelScope)


class ResourceSubscriptions:
    def __init__(self, ask: Callable[..., Awaitable[Raw | Error | NoReply]]) -> None:
        self._ask = ask
        self._held: dict[str, _SharedSubscription] = {}
        self._nursery: trio.Nursery | None = None
        self._is_modern = False
        self._ended = trio.Event()

    def __bool__(self) -> bool:
        return bool(self._held)

    async def run(self, is_modern: bool, task_status: trio.TaskStatus[None]) -> NoReturn:
        """For as long as the process takes calls."""
        self._is_modern = is_modern
        try:
            async with trio.open_nursery() as self._nursery:
                task_status.started()
                await trio.sleep_forever()
        finally:
            self._nursery = None
            self._ended.set()
            for held in self._held.values():
                held.settled.set()
        raise AssertionError

    async def watch(
        self, uri: str, listener: Listener, on_ready: Callable[[], None]
    ) -> Error | None:
        """Return the child's refusal, or else None when it must be asked for anew."""
        if self._nursery is None:
            return None
        if uri not in self._held:
            self._held[uri] = _SharedSubscription()
            self._nursery.start_soon(self._hold, uri, self._held[uri])
        held, ended = self._held[uri], self._ended
        held.listeners.append(listener)
        try:
            with trio.move_on_after(ACKNOWLEDGE_SECONDS if self._is_modern else float("inf")):
                await held.settled.wait()
            if not (held.refusal or ended.is_set()):
                on_ready()
                await ended.wait()
            return held.refusal
        finally:
            held.listeners.remove(listener)
            if not held.listeners:
                del self._held[uri]
                held.holding.cancel()

    def detach_listeners(self) -> None:
        """Have every listener find its child again."""
        self._ended.set()
        self._ended = trio.Event()

    def acknowledged(self, uris: list[str]) -> None:
        for uri in uris:
            if held := self._held.get(uri):
                held.settled.set()

    def updated(self, uri: str) -> None:
        """It may be a part of what was subscribed to."""
        for whole, held in self._held.items():
            if uri.startswith(whole) and (whole[-1:] == "/" or uri[len(whole) :][:1] in "/?#"):
                for listener in held.listeners:
                    listener(uri)

    async def _hold(self, uri: str, held: _SharedSubscription) -> None:
        with held.holding:
            if self._is_modern:
                wanted = {"resourceSubscriptions": [uri]}
                listen = functools.partial(self._ask, "subscriptions/listen", notifications=wanted)
                while isinstance(reply := await listen(), Raw):  # The child ended the stream.
                    await trio.sleep(RELISTEN_SECONDS)
                    self.updated(uri)
            else:
                reply = await self._ask("resources/subscribe", uri=uri)
            if isinstance(reply, NoReply):
                reply = Error(INTERNAL_ERROR, reply.reason)
            held.refusal = reply if isinstance(reply, Error) else None
            held.settled.set()
            await trio.sleep_forever()
        if not (self._is_modern or held.refusal or uri in self._held):
            with trio.move_on_after(ACKNOWLEDGE_SECONDS):
                await self._ask("resources/unsubscribe", uri=uri)
