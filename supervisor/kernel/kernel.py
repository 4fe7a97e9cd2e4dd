"""The kernel: loaded plugins in, one steady set of tools out."""

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager

import msgspec
import trio
from attrs import evolve

from supervisor.bundle import Diagnostic
from supervisor.ipc import INVALID_PARAMS, Budget, Error, Valve
from supervisor.kernel.calls import Ask, Call, Caller, Progress, Tool, ToolResult
from supervisor.kernel.child import Child, ChildKey, ChildStatus, Surroundings
from supervisor.kernel.conversation import Allowance
from supervisor.kernel.delivery import unavailable
from supervisor.kernel.dispatch import Absent, Dispatch
from supervisor.kernel.events import Bell, Event, Events
from supervisor.kernel.names import could_name, prefix_of
from supervisor.kernel.offers import Offers
from supervisor.kernel.records import Member, Records
from supervisor.kernel.registry import Offered, Registry
from supervisor.kernel.restart import Cause
from supervisor.kernel.settings import Limits, RestartPolicy
from supervisor.kernel.skills import Skills
from supervisor.launch import Launcher, Places
from supervisor.text import printable

FIRST_LIST_WAIT = 5.0


class Kernel:
    """Get one from `open_kernel`. What a plugin does comes back as a value, never an exception."""

    def __init__(
        self,
        members: Sequence[Member],
        rejected: Mapping[str, Diagnostic],
        places: Places,
        policy: RestartPolicy,
        limits: Limits,
        records: Records,
    ) -> None:
        self.limits = limits
        self.events = Events()
        self.registry = Registry()
        self.offers = Offers(self.registry, self.events)
        self.dispatch = Dispatch(self.registry, self.events, records.audit, self._await_tool)
        self.budget = Budget(limits.buffered_bytes)
        # A front shuts this while its client is behind, and children's output then waits.
        self.intake = Valve()
        self._changed = Bell()
        self._children: dict[ChildKey, Child] = {}
        self._began = 0.0
        self._records = records
        self.workspace = places.workspace
        roots = {member.plugin.name: member.plugin.root for member in members}
        launcher = Launcher(
            places, roots, dict(os.environ), lambda text: self.events.emit("notice", message=text)
        )
        surroundings = Surroundings(
            launcher,
            records,
            policy,
            limits,
            self.budget,
            self.intake,
            self.events,
            self._changed,
            self.offers.update,
        )
        self.plugins = list(roots)
        self.rejected = list(rejected)
        for folder, rejection in rejected.items():
            self.events.diagnose(folder, "", rejection)
        self.registry.load(Skills(member.plugin for member in members))
        for member in members:
            self._add(member, surroundings)

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Kernel"]:
        """Start every child, and on the way out stop them all and wait for their end."""
        self._began = trio.current_time()
        failure = None
        try:
            async with trio.open_nursery() as nursery:
                for child in self._children.values():
                    child.apply(Cause.START)
                    nursery.start_soon(child.run, name=str(child.key))
                try:
                    yield self
                except (Exception, KeyboardInterrupt, SystemExit) as raised:
                    # Kept from the nursery, which would kill the children and wrap it in a group.
                    failure = raised
                for child in self._children.values():
                    child.apply(Cause.STOP)
        finally:
            self.events.close()
            self._records.audit.close()
        if failure:
            raise failure

    async def list_tools(self, *, wait: float = FIRST_LIST_WAIT) -> list[Tool]:
        """The tools, sorted by name. Children on their first start get `wait` seconds from it."""
        with trio.move_on_at(self._began + wait):
            while any(
                child.state == "starting" and child.catalogue is None and not child.trouble
                for child in self._children.values()
            ):
                await self._changed.wait()
        return [offered.tool for _, offered in sorted(self.registry.tools.items())]

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, object] | None = None,
        *,
        caller: Caller = Caller(),  # noqa: B008 (it is frozen)
        on_progress: Callable[[Progress], None] | None = None,
        ask: Ask | None = None,
    ) -> ToolResult:
        """Call a tool. Cancelling the task cancels the call in the child.

        `ask` puts a question to the person, for a tool that needs their approval.
        """
        raw = msgspec.Raw(msgspec.json.encode(dict(arguments or {})))
        faults: list[Exception] = []

        def report(progress: Progress) -> None:
            # This runs in the task that reads the child, which is not to blame for an exception.
            try:
                if on_progress and not faults:
                    on_progress(progress)
            except Exception as fault:
                faults.append(fault)
                calling.cancel()

        with trio.CancelScope() as calling:
            result = await self.dispatch(Call(name, raw, caller, report, ask=ask))
        if faults:
            raise faults[0]
        return result

    def watch(self) -> AbstractContextManager[trio.MemoryReceiveChannel[Event]]:
        """`with kernel.watch() as events`, then `async for event in events`."""
        return self.events.watch()

    def status(self) -> list[ChildStatus]:
        return [child.status() for child in self._children.values()]

    def diagnostics(self) -> dict[str, list[Diagnostic]]:
        """What is wrong with each plugin, from loading and since."""
        return {plugin: found.copy() for plugin, found in self.events.diagnostics.items()}

    def eject(self, plugin: str, name: str | None = None) -> None:
        """Stop a plugin's children, or the named one, and withdraw their tools until `restore`."""
        for child in self._named(plugin, name):
            child.apply(Cause.EJECT)

    def restore(self, plugin: str, name: str | None = None) -> None:
        """Give ejected children a trial now."""
        for child in self._named(plugin, name):
            child.apply(Cause.RESTORE)

    def _named(self, plugin: str, name: str | None) -> list[Child]:
        found = [
            child
            for key, child in self._children.items()
            if key.plugin == plugin and name in (None, key.name)
        ]
        if not found:
            raise LookupError(f"there is no child {plugin}/{name or '*'}")
        return found

    def _add(self, member: Member, surroundings: Surroundings) -> None:
        plugin, settings, limits = member.plugin, member.settings, self.limits
        for diagnostic in plugin.diagnostics:
            self.events.diagnose(plugin.name, "", diagnostic)
        # A share, so that one plugin's children cannot hoard what the others need.
        part = max(limits.buffered_bytes // 4, limits.message_bytes)
        surroundings = evolve(surroundings, budget=Budget(part, of=self.budget))
        for server in plugin.servers:
            several, count = plugin.declared_servers > 1, len(plugin.servers)
            prefix = prefix_of(plugin.name, server.name if several else None, settings.prefix)
            share = Allowance(limits.tools // count, limits.tool_list_bytes // count)
            child = Child(member, server, prefix, share, surroundings)
            self._children[child.key] = child
            self.offers.add(child)
        for extension in plugin.extensions:
            name = printable(extension.name, 80)
            message = f"extension {name!r} is skipped: plugsup runs only MCP servers"
            diagnostic = Diagnostic("7.2.2", "connection-failure", "plugin.json", message)
            self.events.diagnose(plugin.name, extension.name, diagnostic)

    async def _await_tool(self, name: str) -> Offered | Absent:
        """A tool that is not offered may belong to a child that is starting, or is ejected."""
        likely = [child for child in self._children.values() if could_name(child.prefix, name)]
        with trio.move_on_after(max((child.settings.call_timeout for child in likely), default=0)):
            while name not in self.registry.tools and any(
                child.state in ("starting", "backoff") and not child.is_offered for child in likely
            ):
                await self._changed.wait()
        if found := self.registry.tools.get(name) or self.offers.why_not(name):
            return found
        if unlisted := next((child for child in likely if child.catalogue is None), None):
            return Absent(unlisted.key.plugin, "unavailable", unavailable(unlisted))
        message = f"Unknown tool: {printable(name, 100)}"
        return Absent("", "unknown", ToolResult.failure(message, Error(INVALID_PARAMS, message)))
