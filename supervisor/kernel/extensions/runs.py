"""The open runs of a kernel, by their callers."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio

from supervisor.durable import digest
from supervisor.kernel.calls import Caller
from supervisor.kernel.events import Events
from supervisor.kernel.extensions.run import Conductor, Run
from supervisor.kernel.registry import Invoke, Registry
from supervisor.kernel.settings import Limits
from supervisor.points import table
from supervisor.points.values import RunInfo

# An embedder's callers need not say when they are done.
MAX_UNANNOUNCED = 256
SERVICES_WITHOUT_A_LOOP = tuple(
    name for name in table.SERVICES if name.startswith(("blobs/", "tools/"))
)


class Runs:
    def __init__(
        self,
        registry: Registry,
        events: Events,
        limits: Limits,
        state: str,
        workspace: str | None,
        dispatch: Invoke,
    ) -> None:
        self.registry, self.events, self.limits = registry, events, limits
        self.state, self.dispatch = state, dispatch
        self.open: dict[Caller, Run] = {}
        self.nursery: trio.Nursery | None = None
        self._workspace = workspace
        self._unannounced: dict[Caller, None] = {}
        self._closing: set[trio.Event] = set()

    def of(self, caller: Caller) -> Run:
        if caller not in self.open:
            spare = (each for each in self._unannounced if not self.open[each].calls_in_flight)
            if len(self._unannounced) >= MAX_UNANNOUNCED and (oldest := next(spare, None)):
                self.end(oldest)
            self._unannounced[caller] = None
            self.open[caller] = Run(self, caller, self.info_for(caller))
        return self.open[caller]

    def announce(self, caller: Caller) -> None:
        """Its run lasts until `end`."""
        self.open.setdefault(caller, Run(self, caller, self.info_for(caller)))
        self._unannounced.pop(caller, None)

    def info_for(self, caller: Caller) -> RunInfo:
        workspace = caller.workspace or self._workspace
        scope = digest(workspace) if workspace else "default"
        return RunInfo(os.urandom(16).hex(), scope_id=scope, services=SERVICES_WITHOUT_A_LOOP)

    def end(self, caller: Caller, afterwards: Callable[[], None] = lambda: None) -> None:
        self._unannounced.pop(caller, None)
        run, closed = self.open.pop(caller, None), trio.Event()

        async def close(run: Run) -> None:
            try:
                await run.close()
            finally:
                self._closing.discard(closed)
                closed.set()
                afterwards()

        if run and not run.is_empty and self.nursery:
            self._closing.add(closed)
            self.nursery.start_soon(close, run)
        else:
            if run:
                run.is_closed = True
            afterwards()

    @asynccontextmanager
    async def conducted(
        self, caller: Caller, info: RunInfo, agent: Conductor, folder: str | None
    ) -> AsyncIterator[Run]:
        """A run of the agent loop, inside `Kernel.session`. `run.ready` begins its extensions."""
        if caller in self.open and not self.open[caller].is_empty:
            raise ValueError("this caller has an open run")
        run = self.open[caller] = Run(self, caller, info, agent, folder)
        try:
            yield run
        finally:
            await run.close()

    async def close(self) -> None:
        for caller in list(self.open):
            self.end(caller)
        for closed in list(self._closing):
            await closed.wait()

    def start_soon(self, task: Callable[[], Awaitable[object]]) -> None:
        assert self.nursery, "the kernel is not running"
        self.nursery.start_soon(task)
