"""Resource subscriptions with one process. Any number of listeners share one for each URI."""

from collections.abc import Awaitable, Callable
from functools import partial

import trio
from msgspec import Raw, Struct, field

from supervisor.ipc import INTERNAL_ERROR, Error, NoReply

# A modern child that has not acknowledged by now is taken to be listening.
ACKNOWLEDGE_SECONDS = 2
# The pause before listening again, after a modern child has ended a stream of notifications.
RELISTEN_SECONDS = 2

UpdateListener = Callable[[str], None]


class _SharedSubscription(Struct):
    """The subscription to one URI. `settled` is set once it is accepted, refused or over."""

    listeners: list[UpdateListener] = field(default_factory=list)
    settled: trio.Event = field(default_factory=trio.Event)
    refusal: Error | None = None
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class ResourceSubscriptions:
    """Subscribes for a URI's first listener, and unsubscribes after its last. False if unused."""

    def __init__(self, query: Callable[..., Awaitable[Raw | Error | NoReply]]) -> None:
        self._query = query
        self._by_uri: dict[str, _SharedSubscription] = {}
        self._nursery: trio.Nursery | None = None
        self._is_modern = False
        self._detached = trio.Event()

    def __bool__(self) -> bool:
        return bool(self._by_uri)

    async def run(self, is_modern: bool, task_status: trio.TaskStatus[None]) -> None:
        """Host the subscriptions' tasks. To be cancelled when the process takes no more calls."""
        self._is_modern = is_modern
        try:
            async with trio.open_nursery() as self._nursery:
                task_status.started()
                await trio.sleep_forever()
        finally:
            self._nursery = None
            self._detached.set()
            for subscription in self._by_uri.values():
                subscription.settled.set()

    async def watch(
        self, uri: str, listener: UpdateListener, on_ready: Callable[[], None]
    ) -> Error | None:
        """Call `on_ready` once subscribed, and then `listener` with the URI of each update.

        Return the child's refusal, or None if the caller must find its child and watch again.
        """
        if self._nursery is None:
            return None
        if uri not in self._by_uri:
            self._by_uri[uri] = _SharedSubscription()
            self._nursery.start_soon(self._subscribe, uri, self._by_uri[uri])
        subscription, detached = self._by_uri[uri], self._detached
        subscription.listeners.append(listener)
        try:
            with trio.move_on_after(ACKNOWLEDGE_SECONDS if self._is_modern else float("inf")):
                await subscription.settled.wait()
            if not (subscription.refusal or detached.is_set()):
                on_ready()
                await detached.wait()
            return subscription.refusal
        finally:
            subscription.listeners.remove(listener)
            if not subscription.listeners:
                del self._by_uri[uri]
                subscription.scope.cancel()

    def detach_listeners(self) -> None:
        """Make every `watch` return None, so that each listener looks for its child again."""
        self._detached.set()
        self._detached = trio.Event()

    def on_acknowledged(self, uris: list[str]) -> None:
        for uri in uris:
            if subscription := self._by_uri.get(uri):
                subscription.settled.set()

    def on_updated(self, uri: str) -> None:
        """Tell the listeners of `uri`, and those of any resource that it is a part of."""
        for parent, subscription in self._by_uri.items():
            folder = parent.removesuffix("/") + "/"
            if uri == parent or uri.startswith((folder, f"{parent}?", f"{parent}#")):
                for listener in subscription.listeners:
                    listener(uri)

    async def _subscribe(self, uri: str, subscription: _SharedSubscription) -> None:
        """Keep a subscription with the child until its last listener has left."""
        with subscription.scope:
            if self._is_modern:
                wanted = {"resourceSubscriptions": [uri]}
                listen = partial(self._query, "subscriptions/listen", notifications=wanted)
                while isinstance(reply := await listen(), Raw):  # The child ended the stream.
                    await trio.sleep(RELISTEN_SECONDS)
                    self.on_updated(uri)
            else:
                reply = await self._query("resources/subscribe", uri=uri)
            if isinstance(reply, NoReply):
                reply = Error(INTERNAL_ERROR, reply.reason)
            subscription.refusal = reply if isinstance(reply, Error) else None
            subscription.settled.set()
            await trio.sleep_forever()
        if not (self._is_modern or subscription.refusal or uri in self._by_uri):
            with trio.move_on_after(ACKNOWLEDGE_SECONDS):
                await self._query("resources/unsubscribe", uri=uri)
