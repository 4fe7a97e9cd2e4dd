"""Keep each `subscriptions/listen` alive: proxies cut idle streams, and the kernel asks once."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

import trio

from supervisor.ipc import Id
from supervisor.ipc.messages import encode_notification

LISTEN = "subscriptions/listen"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
# Each holds an HTTP connection of the pool, and calls need the rest.
MAX_SUBSCRIPTIONS = 64
# Seconds before a lapsed subscription is requested again.
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0


class RemoteSubscription:
    """One `subscriptions/listen` request, which is sent again whenever its stream ends.

    `wanted` is its filter. It `has_worked` once the server has acknowledged any attempt.
    """

    def __init__(self, id: Id, wanted: Mapping[str, Any]) -> None:
        self.has_worked = False
        self.lapsed = trio.Event()
        self.renewal = trio.CancelScope()
        self._id, self._wanted = id, wanted
        self._is_acknowledged = False

    def acknowledge(self) -> list[bytes]:
        """Note an acknowledgement. After a lapse, return the notifications that may be missing."""
        is_renewed = self.has_worked and not self._is_acknowledged
        self.has_worked = self._is_acknowledged = True
        return list(self._every_change()) if is_renewed else []

    async def keep_renewing(self, resend: Callable[[], Awaitable[None]]) -> None:
        """Call `resend` after each lapse, until `renewal` is cancelled."""
        pause = FIRST_PAUSE
        with self.renewal:
            while True:
                await self.lapsed.wait()
                pause = FIRST_PAUSE if self._is_acknowledged else min(2 * pause, LONGEST_PAUSE)
                self.lapsed, self._is_acknowledged = trio.Event(), False
                await trio.sleep(pause)
                await resend()

    def _every_change(self) -> Iterator[bytes]:
        """Notifications which say that everything in the filter has changed."""
        tag = {"_meta": {"io.modelcontextprotocol/subscriptionId": self._id}}
        for kind in ("tools", "prompts", "resources"):
            if self._wanted.get(f"{kind}ListChanged"):
                yield encode_notification(f"notifications/{kind}/list_changed", tag)
        for uri in self._wanted.get("resourceSubscriptions") or ():
            yield encode_notification("notifications/resources/updated", {**tag, "uri": uri})
