"""Tell a client of changes: to the lists, and to the resources that it subscribed to."""

from collections.abc import Callable, Collection
from typing import NoReturn

import trio
from msgspec import Struct

from supervisor.gateway.clients import ClientChannel
from supervisor.gateway.eras import no_such_resource
from supervisor.gateway.tool_view import ToolView
from supervisor.ipc import INVALID_PARAMS, Error, Id
from supervisor.kernel import Caller, Kernel
from supervisor.kernel.model.protocol import LEGACY_VERSIONS, LIST_CHANGED, META

UPDATED = "notifications/resources/updated"
MAX_SUBSCRIPTIONS = 1024
_TOO_MANY = Error(INVALID_PARAMS, f"a client may have {MAX_SUBSCRIPTIONS} subscriptions")


class ListenFilter(Struct, rename="camel", omit_defaults=True):
    tools_list_changed: bool = False
    prompts_list_changed: bool = False
    resources_list_changed: bool = False
    resource_subscriptions: list[str] = []


class ChangeNotifier:
    def __init__(
        self, kernel: Kernel, caller: Caller, standing: ClientChannel, menu: ToolView
    ) -> None:
        self.is_initialized = False
        self._kernel = kernel
        self._caller = caller
        self._standing = standing
        self._menu = menu
        self._listed: set[str] = set()
        self._subscribed: dict[str, trio.CancelScope] = {}
        self._following = 0
        self._told = dict(kernel.list_changes.versions)

    def note_listed(self, kind: str) -> None:
        self._listed.add(kind)
        self._told[kind] = self._kernel.list_changes.versions[kind]

    async def announce(self) -> NoReturn:
        """To a legacy client. What arrives before its first list is no news."""
        changes = self._kernel.list_changes
        withdrawals, was_fixed = changes.withdrawals, self._menu.is_fixed
        while True:
            await changes.changed.wait()
            is_withdrawn = self.is_initialized and changes.withdrawals != withdrawals
            kinds = self._listed | ({"tools"} if is_withdrawn else set())
            for kind in self._news(kinds, self._told, was_fixed):
                self._standing.notify(LIST_CHANGED[kind], {})
            withdrawals, was_fixed = changes.withdrawals, self._menu.is_fixed

    async def subscribe(self, uri: str, nursery: trio.Nursery) -> object:
        if uri not in self._subscribed:
            scope = self._subscribed[uri] = trio.CancelScope()

            def tell(uri: str) -> None:
                self._standing.notify(UPDATED, {"uri": uri})

            refusal: object = _TOO_MANY
            try:
                refusal = await nursery.start(self._follow, uri, tell, scope)
            finally:
                if refusal and self._subscribed.get(uri) is scope:
                    del self._subscribed[uri]
            return refusal or {}
        return {}

    def unsubscribe(self, uri: str) -> object:
        if scope := self._subscribed.pop(uri, None):
            scope.cancel()
        return {}

    async def listen(self, id: Id, wanted: ListenFilter, channel: ClientChannel) -> NoReturn:
        """A modern client's stream. Nothing may come before its acknowledgement."""
        tag, changes = {"_meta": {META + "subscriptionId": id}}, self._kernel.list_changes
        told, was_fixed = dict(changes.versions), self._menu.is_fixed
        kinds = {kind for kind in LIST_CHANGED if getattr(wanted, f"{kind}_list_changed")}
        early: set[str] | None = set()

        def tell(uri: str) -> None:
            if early is None:
                channel.notify(UPDATED, {**tag, "uri": uri})
            elif len(early) < MAX_SUBSCRIPTIONS:
                early.add(uri)

        async with trio.open_nursery() as nursery:
            uris = list(dict.fromkeys(wanted.resource_subscriptions))[:MAX_SUBSCRIPTIONS]
            wanted.resource_subscriptions = [
                uri
                for uri in uris
                if not await nursery.start(self._follow, uri, tell, trio.CancelScope())
            ]
            channel.notify(
                "notifications/subscriptions/acknowledged", {**tag, "notifications": wanted}
            )
            missed, early = early or (), None
            for uri in missed:
                tell(uri)
            while True:
                for kind in self._news(kinds, told, was_fixed):
                    channel.notify(LIST_CHANGED[kind], tag)
                was_fixed = self._menu.is_fixed
                await changes.changed.wait()
        raise AssertionError

    def _news(self, kinds: Collection[str], told: dict[str, int], was_fixed: bool) -> list[str]:
        versions = self._kernel.list_changes.versions
        news = [kind for kind in LIST_CHANGED if kind in kinds and told[kind] != versions[kind]]
        told |= {kind: versions[kind] for kind in news}
        return [kind for kind in news if kind != "tools" or not (was_fixed and self._menu.is_fixed)]

    async def _follow(
        self,
        uri: str,
        tell: Callable[[str], None],
        scope: trio.CancelScope,
        task_status: trio.TaskStatus[Error | None],
    ) -> None:
        resources = self._kernel.resources
        await self._kernel.wait_for_lists(self._caller, resources=True)
        exists = resources.has_resource(uri, self._caller)
        if not exists or self._following >= MAX_SUBSCRIPTIONS:
            task_status.started(_TOO_MANY if exists else no_such_resource(LEGACY_VERSIONS[0], uri))
            return
        self._following += 1
        try:
            await resources.subscribe(uri, self._caller, tell, scope, task_status)
        finally:
            self._following -= 1
