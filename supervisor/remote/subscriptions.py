"""Keep each `subscriptions/listen` alive: proxies cut idle streams, and the kernel asks once."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

import trio
from attrs import define, field

from supervisor.ipc import Id, messages

LISTEN = "subscriptions/listen"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
# Each holds one of the link's connections, and calls need the rest.
MAX_SUBSCRIPTIONS = 64
# Seconds before one that has lapsed is asked for again.
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0

_TAG = "io.modelcontextprotocol/subscriptionId"


@define(eq=False)
class RemoteSubscription:
    id: Id
    wanted: Mapping[str, Any]
    has_worked: bool = False
    # Whether the present attempt was acknowledged.
    is_live: bool = False
    lapsed: trio.Event = field(factory=trio.Event)
    renewing: trio.CancelScope = field(factory=trio.CancelScope)

    def acknowledge(self) -> list[bytes]:
        """What may have been missed while nobody listened."""
        missed = list(self._all_news()) if self.has_worked and not self.is_live else []
        self.has_worked = self.is_live = True
        return missed

    async def renew(self, ask: Callable[[], Awaitable[None]]) -> None:
        """Call `ask` after each lapse, until `renewing` is cancelled."""
        pause = FIRST_PAUSE
        with self.renewing:
            while True:
                await self.lapsed.wait()
                pause = FIRST_PAUSE if self.is_live else min(2 * pause, LONGEST_PAUSE)
                self.lapsed, self.is_live = trio.Event(), False
                await trio.sleep(pause)
                await ask()

    def _all_news(self) -> Iterator[bytes]:
        tag = {"_meta": {_TAG: self.id}}
        for kind in ("tools", "prompts", "resources"):
            if self.wanted.get(f"{kind}ListChanged"):
                yield messages.encode_notification(f"notifications/{kind}/list_changed", tag)
        for uri in self.wanted.get("resourceSubscriptions") or ():
            yield messages.encode_notification(
                "notifications/resources/updated", {**tag, "uri": uri}
            )
