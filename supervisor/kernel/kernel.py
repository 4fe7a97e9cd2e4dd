"""The kernel: loaded plugins in, one steady set of tools out."""

import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager

import msgspec
import trio
from msgspec.structs import replace

from supervisor.bugs import log_bug
from supervisor.bundle import Diagnostic
from supervisor.kernel.model.calls import Ask, Call, Caller, Client, Progress, Tool, ToolResult
from supervisor.kernel.model.events import Event, Events
from supervisor.kernel.model.restart import RestartCause
from supervisor.kernel.model.storage import ConfiguredPlugin, Storage
from supervisor.kernel.reconciler import DesiredState, Reconciler
from supervisor.kernel.routing.dispatch import Dispatch
from supervisor.kernel.routing.publisher import ToolPublisher
from supervisor.kernel.routing.resources import ResourceRouter
from supervisor.kernel.runs.registry import CallHandler, Registrant, RegistrationError, Registry
from supervisor.kernel.runs.runs import Runs
from supervisor.kernel.servers.child import ChildStatus
from supervisor.kernel.servers.context import KernelContext
from supervisor.kernel.servers.delivery import deliver
from supervisor.kernel.servers.pool import ServerPool
from supervisor.kernel.tool_waiter import ToolWaiter
from supervisor.launch import Launcher
from supervisor.settings import Limits

FIRST_LIST_WAIT = 5.0
_ANYONE = Caller()


class Kernel:
    """Get one from `open_kernel`. What a plugin does comes back as a value, never an exception."""

    def __init__(
        self, lineup: DesiredState, limits: Limits, records: Storage, is_lazy: bool
    ) -> None:
        self.limits = limits
        # Once set, a front takes no new work.
        self.is_stopping = False
        self.events = events = Events()
        self.registry = Registry()
        self.offers = ToolPublisher(self.registry, events)
        self.state, self.workspace = lineup.paths.state, lineup.paths.workspace
        # Looked up for each call, since a front may wrap it.
        nested: CallHandler = lambda call: self.dispatch(call)  # noqa: E731
        self.runs = Runs(self.registry, events, limits, self.state, self.workspace, nested)
        launcher = Launcher(
            lineup.paths,
            lineup.roots,
            dict(os.environ),
            lambda t: events.emit("notice", message=t),
        )
        self.around = around = KernelContext(
            launcher, records, lineup.restart_policy, limits, events, self.workspace, is_lazy
        )
        self.budget, self.intake = around.budget, around.intake
        self._roster = Reconciler(around, self.offers, self.registry)
        arrivals = ToolWaiter(self._roster, self.registry, self.offers, self.runs, around.changed)
        self.dispatch: CallHandler = Dispatch(self.runs, records.audit, arrivals.await_tool)
        self.library = ResourceRouter(lambda: self.families)
        self._nursery: trio.Nursery | None = None
        self.gateway, self.rejected = lineup.gateway, list(lineup.rejected)
        self._lineup = lineup
        self._host_plugins: set[str] = set()
        self._roster.change_to(lineup)

    @property
    def members(self) -> dict[str, ConfiguredPlugin]:
        return self._roster.members

    @property
    def families(self) -> list[ServerPool]:
        return self._roster.families

    @property
    def plugins(self) -> list[str]:
        return list(self._roster.members)

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Kernel"]:
        """Start the children, and on the way out stop them all and wait for their end."""
        failure = None
        try:
            async with trio.open_nursery() as self._nursery:
                self.runs.nursery = self._nursery
                self._roster.start(self._nursery)
                try:
                    if not self.around.is_lazy:
                        await self._roster.await_lists(self._waking, _ANYONE, 0)
                    yield self
                except (Exception, KeyboardInterrupt, SystemExit) as raised:
                    # Kept from the nursery, which would kill the children and wrap it in a group.
                    failure = raised
                await self.runs.close()
                for family in self._roster.everyone:
                    family.stop()
        finally:
            self._nursery = self.runs.nursery = None
            self.events.close()
            self.around.records.audit.close()
        if failure:
            raise failure

    def change_to(self, lineup: DesiredState) -> dict[str, str]:
        """Restart only the plugins that differ. Their calls in flight finish as they began."""
        assert self._nursery, "the kernel is not running"
        self.around.launcher.reconfigure(lineup.paths, lineup.roots)
        if lineup.gateway != self.gateway:
            self.offers.ring("tools")
        self.around.policy = lineup.restart_policy
        self.gateway, self.rejected = lineup.gateway, list(lineup.rejected)
        self._lineup = lineup
        changes = self._roster.change_to(lineup)
        self._roster.start(self._nursery)
        powers = {(f.member.identity, f.extension): f.settings.powers for f in self.families}
        for run in self.runs.by_caller.values():
            run.drop_revoked(powers)
        return changes

    def load(self, plugin: Registrant) -> None:
        """Add a plugin of the host's own, which runs in this process. Raises RegistrationError."""
        # A child's registrations have one of these in their names.
        if plugin.name in self.members or set(plugin.name) & set("/:("):
            raise RegistrationError(f"a plugin needs a name of its own, not {plugin.name!r}")
        self.registry.load(plugin)
        self._host_plugins.add(plugin.name)
        self.offers.refresh()

    def unload(self, name: str) -> None:
        """Undo all that a plugin brought, in this process or in children."""
        if name in self._host_plugins:
            self._host_plugins.remove(name)
            self.registry.unload(name)
            self.offers.refresh()
        elif name in self.members or name in self._lineup.missing_gates:
            others = [each for each in self._lineup.plugins if each.plugin.name != name]
            missing = [each for each in self._lineup.missing_gates if each != name]
            self.change_to(replace(self._lineup, plugins=others, missing_gates=missing))
        else:
            raise LookupError(f"no plugin named {name!r} is loaded")

    def describe(self) -> dict[str, object]:
        """Who provides what. A gate that is down is still listed, since it still refuses."""
        gates = (each for each in self.families if each.extension and each.settings.gate)
        states = {gate.extension: gate.status()[0].state for gate in gates}
        missing = dict.fromkeys(self._lineup.missing_gates, "missing")
        return {**self.registry.describe(), "gates": {**states, **missing}}

    async def list_tools(
        self, *, wait: float = FIRST_LIST_WAIT, caller: Caller = _ANYONE
    ) -> list[Tool]:
        """The tools, sorted by name. Children on their first start get `wait` seconds from it."""
        await self.await_lists(caller, wait)
        run = self.runs.get_or_create(caller)
        await run.refresh()
        tools = (offered.tool for offered in run.tools())
        return [tool.without_output_schema() if run.may_rewrite(tool) else tool for tool in tools]

    async def await_lists(
        self, caller: Caller, wait: float = FIRST_LIST_WAIT, *, resources: bool = False
    ) -> None:
        await self._roster.await_lists(lambda: self.families, caller, wait, resources)

    async def request(
        self, family: ServerPool, method: str, params: Mapping[str, object], call: Call
    ) -> ToolResult:
        """Ask a server for a prompt, a resource or a completion."""
        began, outcome = time.perf_counter(), "cancelled"
        try:
            result = await deliver(family, method, params, call)
            outcome = "error" if result.is_error else "ok"
        finally:
            who = {"client": call.caller.client, "run": call.caller.run}
            ms = round((time.perf_counter() - began) * 1000, 2)
            family.provision.audit("request", method=method, **who, outcome=outcome, ms=ms)
        return result

    @contextmanager
    def session(self, caller: Caller) -> Iterator[None]:
        """The caller's run. When it ends, so do the children that were this caller's alone."""

        def forget_children() -> None:
            for family in self.families:
                if family.scope == "session" and (
                    own := family.children.get(family.scope_of(caller))
                ):
                    family.forget(own)

        self.runs.begin(caller)
        try:
            yield
        finally:
            self.around.clients.pop(caller, None)
            self.runs.end(caller, forget_children)

    def greet(self, caller: Caller, client: Client) -> None:
        """A client can be reached between its requests from now on, or its roots have changed."""
        self.around.clients.pop(caller, None)
        self.around.clients[caller] = client
        for family in self.families if "roots" in client.capabilities else ():
            child = family.children.get(family.scope_of(caller))
            conversation = child.current() if child and child.scope else None
            if conversation and not conversation.is_modern:
                conversation.notify("notifications/roots/list_changed", {})

    async def settle(self) -> None:
        """Return when no call is in flight."""
        while any(family.calls for family in self._roster.everyone):  # noqa: ASYNC110
            await trio.sleep(0.02)

    def report_bug(self, what: str, error: BaseException) -> None:
        """Log an unexpected error of plugsup's own, with its traceback and with secrets masked."""
        log_bug(what, error, self.around.vault.mask.text)

    def tap(self, observer: Callable[[dict[str, object]], None]) -> None:
        """Have it see each record of the audit log."""
        self.around.records.audit.observers.append(observer)

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, object] | None = None,
        *,
        caller: Caller = _ANYONE,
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
        return [status for family in self._roster.everyone for status in family.status()]

    def diagnostics(self) -> dict[str, list[Diagnostic]]:
        """What is wrong with each plugin, from loading and since."""
        return {plugin: found.copy() for plugin, found in self.events.diagnostics.items() if found}

    def eject(self, plugin: str, name: str | None = None) -> None:
        """Stop a plugin's children, or the named one, and withdraw their tools until `restore`."""
        self._operate(plugin, name, RestartCause.EJECT)

    def restore(self, plugin: str, name: str | None = None) -> None:
        """Give ejected children a trial now."""
        self._operate(plugin, name, RestartCause.RESTORE)

    def restart(self, plugin: str, name: str | None = None) -> None:
        """Give them new processes and a clean record. Their calls in flight fail."""
        self._operate(plugin, name, RestartCause.RESTART)

    def _operate(self, plugin: str, name: str | None, cause: RestartCause) -> None:
        found = [f for f in self._roster.everyone if f.plugin == plugin and name in (None, f.name)]
        if not found:
            raise LookupError(f"there is no child {plugin}/{name or '*'}")
        for family in found:
            family.operate(cause)

    def _waking(self) -> list[ServerPool]:
        return [family for family in self.families if family.is_waking]
