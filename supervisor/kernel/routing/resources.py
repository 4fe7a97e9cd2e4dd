"""The prompts, resources and templates of all servers, and whose each one is.

A URI is never rewritten, since results carry them too. Where two servers list the same one, or
the same prompt, the one listed first has it, as with tools.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import trio
from msgspec import Raw

from supervisor.ipc import INTERNAL_ERROR, METHOD_NOT_FOUND, Error
from supervisor.kernel.client.catalogue import ServerCatalogue
from supervisor.kernel.client.paging import PROMPTS, RESOURCES, ListKind
from supervisor.kernel.model.calls import Caller
from supervisor.kernel.servers.pool import ServerPool
from supervisor.text import printable

RETRY_SECONDS = 0.5


class ResourceRouter:
    def __init__(self, families: Callable[[], Sequence[ServerPool]]) -> None:
        self._families = families

    def entries(self, kind: ListKind, caller: Caller) -> list[Raw]:
        found: dict[str, Raw | None] = {}
        for family, catalogue in self._catalogues():
            own = family.resources_for(caller) if kind is RESOURCES else _entries(catalogue, kind)
            if taken := found.keys() & own.keys():
                name = printable(min(taken), 100)
                family.complain("tool-name-taken", f"its {kind.noun} {name!r} is another plugin's")
            found |= {
                k: raw if family.is_offered else None for k, raw in own.items() if k not in taken
            }
        return [raw for _, raw in sorted(found.items()) if raw]

    def prompt(self, name: str) -> tuple[ServerPool, str] | None:
        """Its server, and that server's name for it."""
        owners = ((f, c.prompts[name][1]) for f, c in self._catalogues() if name in c.prompts)
        return next(owners, None)

    def owner(self, uri: str, caller: Caller) -> ServerPool | None:
        """A URI goes to one server only: the others have no business knowing what is read."""
        able = [(f, c) for f, c in self._catalogues() if "resources" in c.capabilities]
        for family, catalogue in able:
            if uri in family.resources_for(caller) or uri in catalogue.templates:
                return family
        # By how a template begins. Matching all of it would run a plugin's pattern.
        heads = [(t.partition("{")[0], f) for f, c in able for t in c.templates]
        if fitting := [(head, f) for head, f in heads if head and uri.startswith(head)]:
            return max(fitting, key=lambda each: len(each[0]))[1]
        scheme = uri.partition(":")[0] + ":"
        alike = [
            f
            for f, c in able
            if any(u.startswith(scheme) for u in (*f.resources_for(caller), *c.templates))
        ]
        candidates = alike or [family for family, _ in able]
        return candidates[0] if len(candidates) == 1 else None

    async def follow(
        self,
        family: ServerPool,
        uri: str,
        caller: Caller,
        on_update: Callable[[str], None],
        scope: trio.CancelScope,
        task_status: trio.TaskStatus[Error | None],
    ) -> None:
        """Stay subscribed, across restarts and reloads, until `scope` is cancelled.

        It is started with None, or with a refusal.
        """
        if not family.catalogue or "subscribe" not in family.catalogue.capabilities:
            task_status.started(Error(METHOD_NOT_FOUND, f"{family.label} has no subscriptions"))
            return
        is_started, starting = False, trio.move_on_after(family.settings.call_timeout)

        def on_ready() -> None:
            nonlocal is_started
            if is_started:
                on_update(uri)  # It may have changed while nobody was listening.
            else:
                is_started, starting.deadline = True, float("inf")
                task_status.started(None)

        refusal = None
        with scope, starting:
            while is_started or not refusal:
                refusal = await self._watch(str(family), uri, caller, on_update, on_ready)
                await trio.sleep(RETRY_SECONDS if refusal and is_started else 0.01)
        if not is_started:
            task_status.started(refusal or Error(INTERNAL_ERROR, f"{family.label} did not answer"))

    async def _watch(
        self,
        name: str,
        uri: str,
        caller: Caller,
        on_update: Callable[[str], None],
        on_ready: Callable[[], None],
    ) -> Error | None:
        family = next((each for each in self._families() if str(each) == name), None)
        child = family.child_for(caller) if family else None
        if not (child and (conversation := await child.upcoming())):
            return Error(INTERNAL_ERROR, f"{printable(name, 150)} is not running")
        return await conversation.subscriptions.watch(uri, on_update, on_ready)

    def _catalogues(self) -> Iterator[tuple[ServerPool, ServerCatalogue]]:
        return ((each, each.catalogue) for each in self._families() if each.catalogue)


def _entries(catalogue: ServerCatalogue, kind: ListKind) -> Mapping[str, Raw]:
    if kind is PROMPTS:
        return {name: raw for name, (raw, _) in catalogue.prompts.items()}
    return catalogue.templates
