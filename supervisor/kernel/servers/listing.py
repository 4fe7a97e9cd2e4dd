"""A server's lists of tools, prompts and resources: fetched, checked against pins, and cached."""

import math
import re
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
from supervisor.kernel.model.calls import Tool
from supervisor.kernel.model.events import CONFIG_ORIGIN
from supervisor.kernel.servers.reporter import ServerReporter
from supervisor.kernel.servers.spec import ServerSpec

# How often a server with withheld tools checks whether the user has trusted them.
TRUST_INTERVAL = 1.0
# The timeout for a list other than the tools, which a start need not wait long for.
OTHER_LIST_TIMEOUT = 10.0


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


class PrivateResources(Struct):
    """The resources of a child that is not shared, by URI, or None until it has listed them.

    They may name a workspace's files, so neither other callers nor the cache may have them.
    """

    entries: dict[str, Raw] | None = None


class ServerListing:
    """What a server has told us of itself. Its children share it, so all clients see one list.

    catalogue  The lists, or None until they are known. They outlive processes and ejections.
    withheld   The published names of the tools that differ from what the user last trusted.
    era        The era to try first: the last that worked, or "legacy" if the first start died.
    scope      Who shares a child. It is the spec's, unless the server has asked for roots.

    `on_listed(has_changed)` is called each time that the lists have been fetched or checked.
    """

    def __init__(
        self, spec: ServerSpec, reporter: ServerReporter, on_listed: Callable[[bool], None]
    ) -> None:
        self.catalogue: ServerCatalogue | None = None
        self.withheld: frozenset[str] = frozenset()
        self.withheld_reason = ""
        self.era: Era | None = "legacy" if spec.extension else None
        self.scope = spec.scope
        self.spec, self.reporter = spec, reporter
        self._on_listed = on_listed
        self._is_pinned = spec.is_remote if spec.settings.pin is None else spec.settings.pin
        self._pins_version: object = None
        self._adopting = trio.Lock()
        self._needs_saving = trio.Event()

    async def fetch(self, client: McpClient, timeout: float) -> ServerCatalogue | str:
        """Ask a process for all of its lists. Return the error if it gives no list of tools."""
        assert client.negotiated
        spec, capabilities = self.spec, client.negotiated.capabilities
        catalogue = ServerCatalogue(spec.plugin, spec.name, spec.prefix, capabilities)
        for kind in (kind for kind in LIST_KINDS if kind.capability in capabilities):
            seconds = timeout if kind is TOOLS else min(timeout, OTHER_LIST_TIMEOUT)
            fetched = await fetch_list(client.query, kind, spec.list_limits, seconds)
            if fetched.error and fetched.failed and kind is TOOLS:
                return fetched.error
            for raw in fetched.entries:
                catalogue.add(kind, raw, client.secrets.mask)
                await trio.lowlevel.checkpoint()
            if fetched.error:
                catalogue.add_problem(fetched.error)
        for problem in catalogue.problems:
            self.reporter.warn("tool-invalid", problem)
        return catalogue

    async def update(self, catalogue: ServerCatalogue, private: PrivateResources) -> None:
        """Adopt the lists that a child has fetched. `private` is that child's."""
        before = private.entries
        if self.scope != "shared":
            private.entries, catalogue.resources = catalogue.resources, {}
        if await self._adopt(catalogue):
            self._needs_saving.set()
        if self.scope != "shared" and catalogue.resources:  # It asked for roots meanwhile.
            self.narrow_to_workspace(private)
        self._on_listed(private.entries != before)

    def narrow_to_workspace(self, private: PrivateResources) -> None:
        """Give each workspace a child from now on. The resources stay with the present child."""
        self.scope = "workspace"
        if self.catalogue:
            private.entries, self.catalogue.resources = self.catalogue.resources, {}
        self._needs_saving.set()

    async def restore(self, has_children: Callable[[], bool]) -> bool:
        """Adopt the cached lists, era and scope. Return false if the plugin as it is now has none.

        A scope is not narrowed under children that were created while the cache was read.
        """
        if not (cache := self.spec.config.cache):
            return False
        content = await trio.to_thread.run_sync(cache.load, self.spec.storage_key)
        if isinstance(cached := parse(content, CachedLists), Error):
            return False
        spec, self.era = self.spec, cached.era
        if cached.asks_for_roots and self.scope == "shared" and not has_children():
            self.scope = "workspace"
        catalogue = ServerCatalogue(spec.plugin, spec.name, spec.prefix, cached.capabilities)
        catalogue.prompts, catalogue.templates = cached.prompts, cached.templates
        catalogue.resources, catalogue.folder_aliases = cached.resources, cached.folder_aliases
        for raw, original_name in cached.tools:
            catalogue.restore_tool(raw, original_name)
        await self._adopt(catalogue)
        return True

    async def maintain(self, is_published: Callable[[], bool]) -> NoReturn:
        """Write the cache when the lists change, and publish withheld tools once trusted."""
        pins = self.spec.config.pins
        while True:
            with trio.move_on_after(TRUST_INTERVAL if self.withheld else math.inf):
                await self._needs_saving.wait()
            if self._needs_saving.is_set():
                self._needs_saving = trio.Event()
                await self._save()
            # Only while published, or adopting would bring back the tools of an ejected server.
            may_be_trusted = self.withheld and is_published()
            if may_be_trusted and self.catalogue and pins.version() != self._pins_version:
                await self._adopt(self.catalogue)

    async def _adopt(self, catalogue: ServerCatalogue) -> bool:
        """Make it the current catalogue, and set `withheld`. Return whether either changed."""
        withheld, reason = frozenset[str](), ""
        async with self._adopting:
            if self._is_pinned:
                withheld, reason = await trio.to_thread.run_sync(self._untrusted, catalogue)
            if names := sorted(withheld - self.withheld):
                more = f" (as are {len(names) - 1} more)" if len(names) > 1 else ""
                self.reporter.audit("withheld", tools=names[:20], count=len(names))
                message = f"tool {names[0]} is withheld{more}: {reason}"
                self.reporter.warn("tool-withheld", message, CONFIG_ORIGIN)
            has_changed = (catalogue, withheld) != (self.catalogue, self.withheld)
            self.catalogue, self.withheld, self.withheld_reason = catalogue, withheld, reason
            self._on_listed(has_changed)
        return has_changed

    async def _save(self) -> None:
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
            folder_aliases=catalogue.folder_aliases,
        )
        content = msgspec.json.encode(cached)
        with suppress(OSError), trio.CancelScope(shield=True):  # A lost cache only costs a start.
            await trio.to_thread.run_sync(spec.config.cache.save, spec.storage_key, content)

    def _untrusted(self, catalogue: ServerCatalogue) -> tuple[frozenset[str], str]:
        """The published names of the tools that don't match their pins, and the reason. Blocks."""
        config, tools = self.spec.config, catalogue.tools
        # Read first, so that a change during the review is seen afterwards.
        self._pins_version = config.pins.version()
        aliases = catalogue.folder_aliases
        definitions = {name: _as_pinned(tool, name, aliases) for tool, name in tools.values()}
        try:
            untrusted = config.pins.review(self.spec.storage_key, definitions)
        except OSError as error:
            return frozenset(tools), f"its pins cannot be checked: {error}"
        withheld = frozenset(tool.name for tool, name in tools.values() if name in untrusted)
        return withheld, f"it is new or has changed. See `plugsup trust {config.cli_name}`"


def _as_pinned(tool: Tool, original_name: str, folder_aliases: dict[str, str]) -> Raw:
    """The definition without what plugsup chose, so that no new prefix or folder breaks a pin."""
    raw = bytes(tool.raw)
    for folder, alias in folder_aliases.items():
        with suppress(UnicodeEncodeError):  # No JSON text could name such a folder.
            old, new = (msgspec.json.encode(path)[1:-1] for path in (folder, alias))
            raw = new.join(re.split(re.escape(old) + rb"(?![\w-])", raw))
    members = msgspec.json.decode(raw, type=dict[str, Raw])
    return Raw(msgspec.json.encode({**members, "name": original_name}))
