"""A server's lists over time: fetched, held against its pins, cached, and fetched again."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

import msgspec
import trio
from msgspec import Raw, Struct

from supervisor.ipc import Error, parse
from supervisor.kernel.client.catalogue import ServerCatalogue
from supervisor.kernel.client.handshake import Era
from supervisor.kernel.client.paging import LIST_KINDS, TOOLS, ListLimits, fetch_list
from supervisor.kernel.model.calls import Tool
from supervisor.kernel.servers.instance import Instance

if TYPE_CHECKING:
    from supervisor.kernel.servers.child import Child
    from supervisor.kernel.servers.pool import ServerPool

# However often a child says that its list changed, it is fetched no more often than this.
RELIST_INTERVAL = 0.25
# How often a server with withheld tools looks whether they have been trusted.
TRUST_INTERVAL = 1.0
# For a list other than the tools, which the start need not wait long for.
OTHER_PATIENCE = 10.0


class _Memory(Struct):
    """What is cached. The tools are as they were offered, each with its server's name for it."""

    era: Era | None
    asks_for_roots: bool
    tools: list[tuple[Raw, str]]
    prompts: dict[str, tuple[Raw, str]]
    resources: dict[str, Raw]
    templates: dict[str, Raw]
    capabilities: frozenset[str]


class Listing:
    """All children of a server share it, so that every client sees the same tools."""

    def __init__(self, family: "ServerPool", allowance: ListLimits) -> None:
        # None until it is first known. It outlives every process, and an ejection.
        self.catalogue: ServerCatalogue | None = None
        # The offered names of the tools that are not as the user last trusted them.
        self.withheld: frozenset[str] = frozenset()
        self.why_withheld = ""
        self._family = family
        self._allowance = allowance
        self._is_pinned = family.is_remote if family.settings.pin is None else family.settings.pin
        self._pins_version: object = None
        self._adopting = trio.Lock()
        self._unsaved = trio.Event()

    async def fetch(self, child: "Child", life: Instance, patience: float) -> str | None:
        """Return why not, if there are no tools to be had."""
        family, conversation = self._family, life.conversation
        assert conversation.negotiated
        capabilities = conversation.negotiated.capabilities
        catalogue = ServerCatalogue(family.plugin, family.name, family.prefix, capabilities)
        for kind in (each for each in LIST_KINDS if each.capability in capabilities):
            seconds = patience if kind is TOOLS else min(patience, OTHER_PATIENCE)
            fetched = await fetch_list(conversation.query, kind, self._allowance, seconds)
            if fetched.failed and kind is TOOLS:
                return fetched.error
            for raw in fetched.entries:
                catalogue.add(kind, raw, conversation.secrets.mask)
                await trio.lowlevel.checkpoint()
            if fetched.error:
                catalogue.add_problem(fetched.error)
        for problem in catalogue.problems:
            family.complain("tool-invalid", problem)
        if life.is_over:
            return None
        before = child.resources
        if family.scope != "shared":
            child.resources, catalogue.resources = catalogue.resources, {}
        if await self.adopt(catalogue):
            self._unsaved.set()
        if family.scope != "shared" and catalogue.resources:  # It was narrowed meanwhile.
            self.keep_resources_to(child)
        family.offer(child.resources != before)
        return None

    def keep_resources_to(self, child: "Child") -> None:
        """They may name a workspace's files, which neither others nor the cache are to have."""
        if self.catalogue:
            child.resources, self.catalogue.resources = self.catalogue.resources, {}
        self._unsaved.set()

    async def follow(self, child: "Child", life: Instance) -> NoReturn:
        conversation = life.conversation
        while True:
            await conversation.lists_changed.wait()
            conversation.lists_changed = trio.Event()
            began = time.thread_time()
            if fault := await self.fetch(child, life, self._family.settings.call_timeout):
                self._family.complain("connection-failure", fault)
            # A list that is costly to read is read that much less often.
            await trio.sleep(RELIST_INTERVAL + 10 * min(time.thread_time() - began, 3))

    async def adopt(self, catalogue: ServerCatalogue) -> bool:
        """Offer what of it is trusted, and say whether it is news."""
        family, withheld, why = self._family, frozenset[str](), ""
        async with self._adopting:
            if self._is_pinned:
                withheld, why = await trio.to_thread.run_sync(self._review, catalogue)
            if news := sorted(withheld - self.withheld):
                more = f", like {len(news) - 1} more" * (len(news) > 1)
                family.provision.audit("withheld", tools=news[:20], count=len(news))
                family.complain("tool-withheld", f"tool {news[0]} is withheld{more}: {why}")
            is_news = (catalogue, withheld) != (self.catalogue, self.withheld)
            self.catalogue, self.withheld, self.why_withheld = catalogue, withheld, why
            family.offer(is_news)
        return is_news

    async def recall(self) -> bool:
        """Adopt the cached lists, if there are any for the plugin as it is now."""
        family, cache = self._family, self._family.member.cache
        memory = parse(
            await trio.to_thread.run_sync(cache.load, family.key) if cache else b"", _Memory
        )
        if isinstance(memory, Error):
            return False
        family.era = memory.era
        if memory.asks_for_roots and family.scope == "shared" and not family.children:
            family.scope = "workspace"
        catalogue = ServerCatalogue(family.plugin, family.name, family.prefix, memory.capabilities)
        catalogue.prompts, catalogue.templates = memory.prompts, memory.templates
        catalogue.resources = memory.resources
        for raw, own_name in memory.tools:
            catalogue.restore_tool(raw, own_name)
        await self.adopt(catalogue)
        return True

    async def keep_up(self) -> NoReturn:
        """Write the cache, and notice when withheld tools are trusted."""
        family = self._family
        while True:
            with trio.move_on_after(TRUST_INTERVAL if self.withheld else float("inf")):
                await self._unsaved.wait()
            if self._unsaved.is_set():
                self._unsaved = trio.Event()
                await self._save()
            if self.withheld and self.catalogue and family.is_offered:  # noqa: SIM102
                if family.member.pins.version() != self._pins_version:
                    await self.adopt(self.catalogue)

    async def _save(self) -> None:
        family, found = self._family, self.catalogue
        if found and (cache := family.member.cache):
            tools = [(Raw(tool.raw), own_name) for tool, own_name in found.tools.values()]
            is_narrowed = family.scope != family.settings.scope
            lists = tools, found.prompts, found.resources, found.templates, found.capabilities
            content = msgspec.json.encode(_Memory(family.era, is_narrowed, *lists))
            with suppress(OSError), trio.CancelScope(shield=True):  # It only costs a start.
                await trio.to_thread.run_sync(cache.save, family.key, content)

    def _review(self, catalogue: ServerCatalogue) -> tuple[frozenset[str], str]:
        member, tools = self._family.member, catalogue.tools
        # First, so that a change during the review is seen afterwards.
        self._pins_version = member.pins.version()
        definitions = {own: _as_its_server_names_it(tool, own) for tool, own in tools.values()}
        try:
            untrusted = member.pins.review(self._family.key, definitions)
        except OSError as fault:
            return frozenset(tools), f"its pins cannot be checked: {fault}"
        why = f"it is new or has changed. See `plugsup trust {member.cli_name}`"
        return frozenset(name for name, (_, own) in tools.items() if own in untrusted), why


def _as_its_server_names_it(tool: Tool, name: str) -> Raw:
    """So that another prefix is no change."""
    members = msgspec.json.decode(tool.raw, type=dict[str, Raw])
    return Raw(msgspec.json.encode({**members, "name": name}))
