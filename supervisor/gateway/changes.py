"""Tell a client of changes: to the lists, and to the resources that it subscribed to."""

from collections.abc import Callable, Collection

import trio

from supervisor.gateway.clients import ClientChannel
from supervisor.gateway.eras import no_such_resource
from supervisor.gateway.schema import ListenFilter
from supervisor.gateway.tool_view import ToolView
from supervisor.ipc import INVALID_PARAMS, Error, Id
from supervisor.kernel import Caller, Kernel
from supervisor.kernel.model.protocol import LEGACY_VERSIONS, LIST_CHANGED, META

UPDATED = "notifications/resources/updated"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
MAX_SUBSCRIPTIONS = 1024
_TOO_MANY = Error(INVALID_PARAMS, f"a client may have {MAX_SUBSCRIPTIONS} subscriptions")


class ChangeNotifier:
    """Sends one client its notifications of change.

    A legacy client gets them on the `standing` channel: of the lists that it has fetched, and of
    the resources that it has subscribed to. A modern client gets what it asks for with `listen`.
    The kernel numbers the versions of each list, and a change is a version not yet announced.
    """

    def __init__(self, kernel: Kernel, caller: Caller, standing: ClientChannel, view: ToolView):
        self.is_initialized = False
        self._kernel = kernel
        self._caller = caller
        self._standing = standing
        self._view = view
        self._listed: set[str] = set()
        self._subscribed: dict[str, trio.CancelScope] = {}
        self._follow_count = 0
        self._sent_versions = dict(kernel.list_changes.versions)

    def note_listed(self, kind: str) -> None:
        self._listed.add(kind)
        self._sent_versions[kind] = self._kernel.list_changes.versions[kind]

    async def announce_to_legacy(self) -> None:
        """Until cancelled, announce changes to the fetched lists, and every withdrawn tool."""
        changes = self._kernel.list_changes
        withdrawals, was_fixed = changes.withdrawals, self._view.is_fixed
        while True:
            await changes.changed.wait()
            is_withdrawn = self.is_initialized and changes.withdrawals != withdrawals
            kinds = self._listed | ({"tools"} if is_withdrawn else set())
            for kind in self._changed(kinds, self._sent_versions, was_fixed):
                self._standing.notify(LIST_CHANGED[kind], {})
            withdrawals, was_fixed = changes.withdrawals, self._view.is_fixed

    async def subscribe(self, uri: str, nursery: trio.Nursery) -> object:
        """Subscribe a legacy client to a resource. Return the empty result, or an `Error`."""
        if uri in self._subscribed:
            return {}
        scope = self._subscribed[uri] = trio.CancelScope()
        # Should the start be cancelled, the subscription is forgotten as if it were refused.
        refusal: Error | None = _TOO_MANY
        try:
            refusal = await nursery.start(self._follow, uri, self._notify_updated, scope)
        finally:
            if refusal and self._subscribed.get(uri) is scope:
                del self._subscribed[uri]
        return refusal or {}

    def unsubscribe(self, uri: str) -> None:
        if scope := self._subscribed.pop(uri, None):
            scope.cancel()

    async def listen(self, id: Id, wanted: ListenFilter | None, channel: ClientChannel) -> None:
        """Serve `subscriptions/listen` until cancelled. Updates wait for the acknowledgement."""
        wanted = wanted or ListenFilter()
        tag, changes = {"_meta": {META + "subscriptionId": id}}, self._kernel.list_changes
        sent, was_fixed = dict(changes.versions), self._view.is_fixed
        kinds = {kind for kind in LIST_CHANGED if getattr(wanted, f"{kind}_list_changed")}
        early: set[str] | None = set()  # Updates before the acknowledgement. None after it.

        def on_update(uri: str) -> None:
            if early is None:
                channel.notify(UPDATED, {**tag, "uri": uri})
            elif len(early) < MAX_SUBSCRIPTIONS:
                early.add(uri)

        async with trio.open_nursery() as nursery:
            uris = list(dict.fromkeys(wanted.resource_subscriptions))[:MAX_SUBSCRIPTIONS]
            wanted.resource_subscriptions = []
            for uri in uris:
                if not await nursery.start(self._follow, uri, on_update, trio.CancelScope()):
                    wanted.resource_subscriptions.append(uri)
            channel.notify(ACKNOWLEDGED, {**tag, "notifications": wanted})
            missed, early = early or (), None
            for uri in missed:
                on_update(uri)
            while True:
                for kind in self._changed(kinds, sent, was_fixed):
                    channel.notify(LIST_CHANGED[kind], tag)
                was_fixed = self._view.is_fixed
                await changes.changed.wait()

    def _notify_updated(self, uri: str) -> None:
        self._standing.notify(UPDATED, {"uri": uri})

    def _changed(self, kinds: Collection[str], sent: dict[str, int], was_fixed: bool) -> list[str]:
        """Those of `kinds` that have changed since the versions in `sent`, which is updated.

        A fixed view shows the same three tools whatever changes behind them.
        """
        versions = self._kernel.list_changes.versions
        changed = [kind for kind in LIST_CHANGED if kind in kinds and sent[kind] != versions[kind]]
        sent |= {kind: versions[kind] for kind in changed}
        stayed_fixed = was_fixed and self._view.is_fixed
        return [kind for kind in changed if not (kind == "tools" and stayed_fixed)]

    async def _follow(
        self,
        uri: str,
        on_update: Callable[[str], None],
        scope: trio.CancelScope,
        task_status: trio.TaskStatus[Error | None],
    ) -> None:
        """Follow a resource until `scope` is cancelled. Starts with None, or with a refusal."""
        resources = self._kernel.resources
        await self._kernel.wait_for_lists(self._caller, resources=True)
        exists = resources.has_resource(uri, self._caller)
        if not exists or self._follow_count >= MAX_SUBSCRIPTIONS:
            task_status.started(_TOO_MANY if exists else no_such_resource(LEGACY_VERSIONS[0], uri))
            return
        self._follow_count += 1
        try:
            await resources.subscribe(uri, self._caller, on_update, scope, task_status)
        finally:
            self._follow_count -= 1
