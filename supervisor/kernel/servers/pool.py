"""One declared server: its lists, and a child for each group of callers that shares one."""

import math
from collections.abc import Callable, Mapping

import trio
from msgspec import Raw

from supervisor.bundle import Diagnostic, RemoteServer
from supervisor.ipc import BufferBudget
from supervisor.kernel.client.catalogue import ServerCatalogue
from supervisor.kernel.client.handshake import Era
from supervisor.kernel.client.mcp_client import ChildConnection, McpClient
from supervisor.kernel.client.paging import ListLimits
from supervisor.kernel.client.permissions import ClientPermissions
from supervisor.kernel.model.calls import Caller, Client
from supervisor.kernel.model.events import Notifier
from supervisor.kernel.model.names import prefix_of
from supervisor.kernel.model.restart import RestartCause, State
from supervisor.kernel.model.storage import ConfiguredPlugin
from supervisor.kernel.servers.child import Child, ChildStatus
from supervisor.kernel.servers.context import KernelContext
from supervisor.kernel.servers.listing import Listing
from supervisor.kernel.servers.starter import Server, ServerStarter
from supervisor.settings import WORKSPACE, SharingScope
from supervisor.text import printable

IDLE_TIMEOUT = 600
MAX_CHILDREN = 128
# How long a successor waits for the old processes, which may hold a lock on the plugin's data.
HANDOVER_SECONDS = 3


class ServerPool:
    """`on_change` hears when its lists are to be offered anew, or withdrawn."""

    # What it is called in messages, and the file that declares it.
    noun, origin = "server", "mcp.json"
    # A child has no business asking us much: more than this at once is refused.
    requests = 64
    # The registry's name for the extension that these tools are of.
    extension = ""

    def __init__(
        self,
        member: ConfiguredPlugin,
        server: Server,
        around: KernelContext,
        budget: BufferBudget,
        on_change: Callable[["ServerPool"], None],
    ) -> None:
        plugin, settings, limits = member.plugin, member.settings, around.limits
        self.member, self.settings, self.around, self.budget = member, settings, around, budget
        self.plugin, self.name = plugin.name, server.name
        self.label = f"Plugin {plugin.name}, {self.noun} {printable(server.name, 80)}"
        self.is_remote = isinstance(server, RemoteServer)
        self.kind = "remote" if self.is_remote else self.noun
        # What its pins and cached lists are kept under.
        self.key = server.name
        several = plugin.declared_servers > 1
        self.prefix = prefix_of(plugin.name, server.name if several else None, settings.prefix)
        self.leave = ClientPermissions(settings.sampling, f"[{plugin.name}] " * bool(self.prefix))
        self.idle_timeout = settings.idle_timeout or (IDLE_TIMEOUT if around.is_lazy else math.inf)
        self.is_granted_workspace = any(
            WORKSPACE in each for each in (*settings.read, *settings.write)
        )
        needs_one = self.is_granted_workspace or any(WORKSPACE in v for v in settings.env.values())
        self.scope: SharingScope = (
            "workspace" if needs_one and settings.scope == "shared" else settings.scope
        )
        self.provision = ServerStarter(member, server, around)
        count = len(plugin.servers) + len(plugin.extensions)
        share = ListLimits(limits.tools // count, limits.tool_list_bytes // count)
        self.listing = Listing(self, share)
        self.children: dict[str, Child] = {}
        self.era: Era | None = None
        # The caller of each request in flight.
        self.calls: dict[object, Caller] = {}
        # When its first child was started for a list.
        self.first_sought = math.inf
        self.is_offered = False
        # Whether it is yet to be known if there is a cached list.
        self.is_waking = True
        self.is_retired = False
        self.ended = trio.Event()
        self.is_ejected = False
        self._on_change = on_change
        self._quiet = Notifier()
        self._unstarted: list[Child] = []

    def __str__(self) -> str:
        return f"{self.plugin}/{self.name}"

    @property
    def catalogue(self) -> ServerCatalogue | None:
        return self.listing.catalogue

    @property
    def why_no_child(self) -> str:
        return "was stopped" if self.is_retired else f"already runs {MAX_CHILDREN} children"

    def converse(self, line: ChildConnection, child: Child) -> McpClient:
        return McpClient(line, child)

    async def run(self, predecessor: "ServerPool | None") -> None:
        """Supervise its children until it is retired, and its calls have finished."""
        try:
            if predecessor:
                with trio.move_on_after(HANDOVER_SECONDS):
                    await predecessor.ended.wait()
                predecessor = None
            is_known = self.around.is_lazy and await self.listing.recall()
            self.is_waking = False
            if not is_known and (self.scope == "shared" or self._has_one_workspace):
                self.start_for(Caller())
            self.around.changed.notify()
            async with trio.open_nursery() as beside:
                beside.start_soon(self.listing.keep_up)
                await self._supervise()
                beside.cancel_scope.cancel()
        finally:
            self.is_waking = False
            self.ended.set()

    async def _supervise(self) -> None:
        async with trio.open_nursery() as nursery:
            while not self.is_retired or self.calls:
                while self._unstarted:
                    nursery.start_soon(self._unstarted.pop().run, name=str(self))
                if self.is_retired:
                    needed = set(map(self.scope_of, self.calls.values()))
                    for child in [c for c in self.children.values() if c.scope not in needed]:
                        self.forget(child)
                await self._quiet.wait()
            self.stop()

    def child_for(self, caller: Caller) -> Child | None:
        scope = "" if self.scope == "shared" else self.scope_of(caller)
        if (child := self.children.get(scope)) or self.is_retired:
            return child
        if len(self.children) >= MAX_CHILDREN:
            return None
        child = self.children[scope] = Child(self, scope, caller.workspace or self.around.workspace)
        if self.is_ejected:
            child.apply(RestartCause.EJECT)
        self._unstarted.append(child)
        self._quiet.notify()
        return child

    def scope_of(self, caller: Caller) -> str:
        workspace = caller.workspace or self.around.workspace
        # A session keeps to one workspace, unless its embedder says otherwise.
        session = f"session {caller.run or caller.client} in {workspace or 'no workspace'}"
        return {"shared": "", "workspace": f"workspace {workspace or '(none)'}"}.get(
            self.scope, session
        )

    def start_for(self, caller: Caller) -> Child | None:
        if child := self.child_for(caller):
            child.apply(RestartCause.START)
        return child

    def audience(self, child: Child) -> dict[Caller, Client]:
        clients = self.around.clients.items()
        return {caller: each for caller, each in clients if self.scope_of(caller) == child.scope}

    def resources_for(self, caller: Caller) -> Mapping[str, Raw]:
        if self.scope == "shared":
            return self.catalogue.resources if self.catalogue else {}
        child = self.children.get(self.scope_of(caller))
        return (child and child.resources) or {}

    def narrow(self, child: Child, caller: Caller | None) -> None:
        """It asked for roots, so what it knows belongs to one workspace."""
        if self.scope == "shared":
            self.scope = "workspace"
            child.workspace = (caller.workspace if caller else None) or child.workspace
            child.scope = self.scope_of(Caller(workspace=child.workspace))
            self.children = {child.scope: child}
            self.listing.keep_resources_to(child)
            if conversation := child.current():
                conversation.subscriptions.detach_listeners()  # Some are no longer this child's.

    def finish_call(self, ticket: object) -> None:
        del self.calls[ticket]
        if self.is_retired:
            self._quiet.notify()

    def offer(self, is_news: bool) -> None:
        if (is_news or not self.is_offered) and not (self.is_ejected or self.is_retired):
            self.is_offered = True
            self._on_change(self)
            self.around.changed.notify()

    def withdraw(self) -> None:
        """One workspace's or session's trouble does not take the tools from the others."""
        if self.is_offered and (self.is_ejected or self._has_one_child) and not self.is_retired:
            self.is_offered = False
            self._on_change(self)

    def operate(self, cause: RestartCause) -> None:
        """Eject, restore or restart all of its children, as the user asks."""
        self.is_ejected = cause is RestartCause.EJECT
        for child in list(self.children.values()):
            child.apply(cause)
        if self.is_ejected:
            self.withdraw()
        elif self.catalogue and not (self.children and self._has_one_child):
            self.offer(False)
        self.around.changed.notify()

    def retire(self) -> None:
        self.is_retired = True
        self._quiet.notify()

    def stop(self) -> None:
        self.retire()
        for child in list(self.children.values()):
            child.apply(RestartCause.STOP)

    def status(self) -> list[ChildStatus]:
        state: State = "ejected" if self.is_ejected else "idle"
        unused = ChildStatus(self.plugin, self.name, self.kind, state, None, 0, None, None)
        return [child.status() for child in self.children.values()] or [unused] * (
            not self.is_retired
        )

    def diagnose(self, diagnostic: Diagnostic) -> None:
        message = f"{self.noun} {printable(self.name, 80)!r}: {printable(diagnostic.message)}"
        origin = self.origin if diagnostic.origin == "mcp.json" else diagnostic.origin
        named = Diagnostic(diagnostic.section, diagnostic.rule, origin, message)
        self.around.events.diagnose(self.plugin, self.name, named)

    def complain(self, rule: str, message: str) -> None:
        self.diagnose(Diagnostic("7.2.2", rule, "mcp.json", message))

    def forget(self, child: Child) -> None:
        """A later call gets a new child."""
        if self.children.get(child.scope) is child:
            del self.children[child.scope]
        child.apply(RestartCause.STOP)

    @property
    def _has_one_workspace(self) -> bool:
        return self.scope == "workspace" and not self.around.is_lazy

    @property
    def _has_one_child(self) -> bool:
        return self.scope == "shared" or (self._has_one_workspace and len(self.children) == 1)
