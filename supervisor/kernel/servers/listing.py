"""A server's lists of tools, prompts and resources: fetched, checked against pins, and cached."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import msgspec
import trio
from msgspec import Raw, Struct

from supervisor.ipc import Error, parse
from supervisor.kernel.client.catalogue import ServerCatalogue
from supervisor.kernel.client.handshake import Era
from supervisor.kernel.client.mcp_client import McpClient
from supervisor.kernel.client.paging import LIST_KINDS, TOOLS, fetch_list
from supervisor.kernel.model.events import CONFIG_ORIGIN
from supervisor.kernel.servers.pinning import Withheld, aliases_in, check_pins
from supervisor.kernel.servers.reporter import ServerReporter
from supervisor.kernel.servers.spec import ServerSpec
from supervisor.settings import WORKSPACE
from supervisor.version import VERSION

# How often a server with withheld tools checks whether the user has trusted them.
TRUST_INTERVAL = 1.0
# The timeout for a list other than the tools, which a start need not wait long for.
OTHER_LIST_TIMEOUT = 10.0
# Cached lists that are older than this are still shown, but their server is asked again.
FRESH_SECONDS = 7 * 86_400


class CachedLists(Struct):
    """A cache entry. Each tool and prompt is as published, with its server's name for it."""

    era: Era | None
    asks_for_roots: bool
    tools: list[tuple[Raw, str]]
    prompts: dict[str, tuple[Raw, str]]
    resources: dict[str, Raw]
    templates: dict[str, Raw]
    capabilities: frozenset[str]
    folder_aliases: dict[str, str] = {}
    instructions: str = ""
    unfit_tools: int = 0
    listed_at: float = 0
    plugsup_version: str = ""

    def holds_for(self, workspace: str | None) -> bool:
        """False if the lists name another workspace, or if nothing in them would start the server.

        A server may offer nothing in an empty project or before a login, and then never be asked.
        """
        named = {folder for folder, alias in self.folder_aliases.items() if alias == WORKSPACE}
        is_empty = not (self.tools or self.prompts or self.resources or self.templates)
        return named <= {workspace} and not is_empty


class PrivateResources(Struct):
    """The resources of a child that is not shared, by URI, or None until it has listed them.

    They may name a workspace's files, so neither other callers nor the cache may have them.
    """

    entries: dict[str, Raw] | None = None


class ServerListing:
    """What a server has told us of itself. Its children share it, so all clients see one list.

    catalogue  The lists, or None until they are known. They outlive processes and ejections.
    withheld   What differs from what the user last trusted.
    is_cached  The lists are the cache's, and no process has listed them since.
    is_stale   They are cached, and should be fetched again when a client wants them.
    era        The era to try first: the last that worked, or "legacy" if the first start died.
    scope      Who shares a child. It is the spec's, unless the server has asked for roots.

    `on_listed(has_changed)` is called each time that the lists have been fetched or checked.
    """

    def __init__(
        self, spec: ServerSpec, reporter: ServerReporter, on_listed: Callable[[bool], None]
    ) -> None:
        self.catalogue: ServerCatalogue | None = None
        self.withheld = Withheld()
        self.is_cached = self.is_stale = False
        self.era: Era | None = "legacy" if spec.extension else None
        self.scope = spec.scope
        self.spec, self.reporter = spec, reporter
        self._on_listed = on_listed
        self._is_pinned = spec.is_remote if spec.settings.pin is None else spec.settings.pin
        self._pins_version: object = None
        self._adopting = trio.Lock()
        self._needs_saving = trio.Event()

    @property
    def instructions(self) -> str:
        """The server's instructions, or "" while they are unknown or withheld."""
        if not self.catalogue or self.withheld.instructions:
            return ""
        return self.catalogue.instructions

    async def fetch(self, client: McpClient, timeout: float) -> ServerCatalogue | str:
        """Ask a process for all of its lists. Return the error if it gives no list of tools."""
        assert client.negotiated
        spec, capabilities = self.spec, client.negotiated.capabilities
        catalogue = ServerCatalogue(spec.plugin, spec.name, spec.prefix, capabilities)
        catalogue.set_instructions(client.negotiated.instructions, client.secrets.mask)
        for kind in (kind for kind in LIST_KINDS if kind.capability in capabilities):
            seconds = timeout if kind is TOOLS else min(timeout, OTHER_LIST_TIMEOUT)
            fetched = await fetch_list(client.query, kind, spec.list_limits, seconds)
            if fetched.error and fetched.failed and kind is TOOLS:
                return fetched.error
            for raw in fetched.entries:
                catalogue.add(kind, raw, client.secrets.mask)
                await trio.lowlevel.checkpoint()
            if kind is TOOLS:
                catalogue.unfit_tools = len(fetched.entries) - len(catalogue.tools)
            if fetched.error:
                catalogue.add_problem(fetched.error)
        for problem in catalogue.problems:
            self.reporter.warn("tool-invalid", problem)
        return catalogue

    async def update(
        self, catalogue: ServerCatalogue, private: PrivateResources, *, is_for_one_client: bool
    ) -> None:
        """Adopt the lists that a child has fetched. `private` is that child's.

        A child that knows its one client may leave out tools that this client can't use. Other
        clients must not lose them, whether through the cache or in a session of their own.
        """
        before, known = private.entries, self.catalogue.tools if self.catalogue else {}
        is_partial = is_for_one_client and catalogue.tools.keys() < known.keys()
        if is_partial and self.scope == "session" and before is None:
            catalogue.tools = known | catalogue.tools
        if self.scope != "shared":
            private.entries, catalogue.resources = catalogue.resources, {}
        is_news = await self._adopt(catalogue) or self.is_cached
        if is_news and (self.is_stale or not is_partial):
            self._needs_saving.set()
        self.is_cached = self.is_stale = False
        if self.scope != "shared" and catalogue.resources:  # It asked for roots meanwhile.
            self.narrow_to_workspace(private)
        self._on_listed(private.entries != before)

    def narrow_to_workspace(self, private: PrivateResources) -> None:
        """Give each workspace a child from now on. The resources stay with the present child."""
        self.scope = "workspace"
        if self.catalogue:
            private.entries, self.catalogue.resources = self.catalogue.resources, {}
        self._needs_saving.set()

    async def restore(self, workspace: str | None, has_children: Callable[[], bool]) -> bool:
        """Adopt the cached lists, era and scope. Return false if the plugin as it is now has none.

        A scope is not narrowed under children that were created while the cache was read.
        """
        if not (cache := self.spec.config.cache):
            return False
        content = await trio.to_thread.run_sync(cache.load, self.spec.storage_key)
        if isinstance(cached := parse(content, CachedLists), Error):
            return False
        if not (self.spec.extension or cached.holds_for(workspace)):
            return False
        spec, self.era = self.spec, cached.era
        if cached.asks_for_roots and self.scope == "shared" and not has_children():
            self.scope = "workspace"
        catalogue = ServerCatalogue(spec.plugin, spec.name, spec.prefix, cached.capabilities)
        catalogue.prompts, catalogue.templates = cached.prompts, cached.templates
        catalogue.resources, catalogue.folder_aliases = cached.resources, cached.folder_aliases
        catalogue.instructions, catalogue.unfit_tools = cached.instructions, cached.unfit_tools
        for raw, original_name in cached.tools:
            catalogue.restore_tool(raw, original_name)
        self.is_cached = True
        await self._adopt(catalogue)
        is_old = abs(time.time() - cached.listed_at) > FRESH_SECONDS
        # The server may have undone a change, and a call of a withheld tool would not start it.
        is_doubtful = is_old or cached.plugsup_version != VERSION or bool(self.withheld)
        self.is_stale = self.is_cached and is_doubtful
        return True

    async def maintain(self, is_published: Callable[[], bool]) -> NoReturn:
        """Write the cache when the lists change, and publish withheld tools once trusted."""
        while True:
            with trio.move_on_after(TRUST_INTERVAL if self.withheld else math.inf):
                await self._needs_saving.wait()
            await self.save()
            # Only while published, or adopting would bring back the tools of an ejected server.
            if is_published():
                await self.recheck_pins()

    async def recheck_pins(self) -> bool:
        """Publish what the user has trusted since the last check. Return whether there was any."""
        before = self.withheld
        if before and self.spec.config.pins.version() != self._pins_version:
            await self._adopt(None)
        return self.withheld != before

    async def _adopt(self, new: ServerCatalogue | None) -> bool:
        """Make a catalogue the current one, or keep that, and set `withheld`.

        Return whether either changed.
        """
        withheld = Withheld()
        async with self._adopting:
            catalogue = new or self.catalogue
            assert catalogue
            if self._is_pinned:
                # Read first, so that a change during the review is seen afterwards.
                self._pins_version = self.spec.config.pins.version()
                withheld = await trio.to_thread.run_sync(check_pins, self.spec, catalogue)
            self._report(withheld)
            has_changed = (catalogue, withheld) != (self.catalogue, self.withheld)
            self.catalogue, self.withheld = catalogue, withheld
            self._on_listed(has_changed)
        return has_changed

    def _report(self, withheld: Withheld) -> None:
        """Log what is newly withheld."""
        if names := sorted(withheld.tools - self.withheld.tools):
            more = f" (as are {len(names) - 1} more)" if len(names) > 1 else ""
            self.reporter.audit("withheld", tools=names[:20], count=len(names))
            message = f"tool {names[0]} is withheld{more}: {withheld.reason}"
            self.reporter.warn("tool-withheld", message, CONFIG_ORIGIN)
        if withheld.instructions and not self.withheld.instructions:
            self.reporter.audit("withheld", tools=[], count=0, instructions=True)
            message = f"the text of its instructions is withheld: {withheld.reason}"
            self.reporter.warn("instructions-withheld", message, CONFIG_ORIGIN)

    async def save(self) -> None:
        """Write the cache, if the lists have changed since it was last written."""
        if not self._needs_saving.is_set():
            return
        self._needs_saving = trio.Event()
        spec, catalogue = self.spec, self.catalogue
        if not (catalogue and spec.config.cache):
            return
        cached = CachedLists(
            era=self.era,
            asks_for_roots=self.scope != spec.settings.scope,
            tools=[(Raw(tool.raw), name) for tool, name in catalogue.tools.values()],
            prompts=catalogue.prompts,
            resources=catalogue.resources,
            templates=catalogue.templates,
            capabilities=catalogue.capabilities,
            instructions=catalogue.instructions,
            unfit_tools=catalogue.unfit_tools,
            listed_at=time.time(),
            plugsup_version=VERSION,
        )
        cached.folder_aliases = aliases_in(msgspec.json.encode(cached), catalogue.folder_aliases)
        content = msgspec.json.encode(cached)
        with suppress(OSError), trio.CancelScope(shield=True):  # A lost cache only costs a start.
            await trio.to_thread.run_sync(spec.config.cache.save, spec.storage_key, content)
