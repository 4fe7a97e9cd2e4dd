"""A supervised child: it carries out the restart table, and outlasts its processes."""

import random
import time
from collections.abc import Callable
from typing import NamedTuple

import trio
from attrs import frozen

from supervisor.bundle import Diagnostic, StdioServer
from supervisor.ipc import Budget, Valve
from supervisor.kernel.catalogue import Catalogue
from supervisor.kernel.conversation import Allowance, Conversation
from supervisor.kernel.events import Bell, Events
from supervisor.kernel.handshake import Era
from supervisor.kernel.life import Ending, Life
from supervisor.kernel.output import Output
from supervisor.kernel.restart import Action, Cause, Moment, Record, State, step
from supervisor.kernel.settings import Limits, PluginSettings, RestartPolicy
from supervisor.launch import Launcher, Refusal, Tier
from supervisor.text import printable

# However often a child says that its list changed, it is fetched no more often than this.
RELIST_INTERVAL = 0.25


class ChildKey(NamedTuple):
    plugin: str
    name: str
    # Who shares this child. "" is everyone.
    scope: str = ""

    def __str__(self) -> str:
        return f"{self.plugin}/{self.name}" + (f" ({self.scope})" if self.scope else "")


@frozen
class ChildStatus:
    plugin: str
    name: str
    kind: str
    state: State
    pid: int | None
    restarts: int
    sandbox: Tier | None
    last_exit: str | None


@frozen
class Surroundings:
    """What the children of a kernel share; `budget`, those of one plugin."""

    launcher: Launcher
    policy: RestartPolicy
    limits: Limits
    budget: Budget
    intake: Valve
    events: Events
    # Rung at every change of any child's state.
    changed: Bell
    # Told when a child's tools are to be offered anew, or withdrawn.
    on_tools: Callable[["Child"], None]


class Child:
    def __init__(
        self,
        key: ChildKey,
        server: StdioServer,
        settings: PluginSettings,
        prefix: str,
        allowance: Allowance,
        surroundings: Surroundings,
    ) -> None:
        self.key = key
        self.settings = settings
        self.prefix = prefix
        self.label = f"Plugin {key.plugin}, server {printable(key.name, 80)}"
        # None until its first start. It outlives every process, and an ejection.
        self.catalogue: Catalogue | None = None
        self.is_offered = False
        # The report of its last failure.
        self.trouble: str | None = None
        self._server = server
        self._allowance = allowance
        self._around = surroundings
        self._record = Record()
        self._changed = Bell()
        self._launch_is_due = False
        self._launching = trio.CancelScope()
        self._launches = 0
        self._life: Life | None = None
        self._era: Era | None = None
        self._tier: Tier | None = None
        self._last_exit: str | None = None

    @property
    def state(self) -> State:
        return self._record.state

    def status(self) -> ChildStatus:
        plugin, name, _ = self.key
        pid = self._life.process.pid if self._life else None
        restarts = max(0, self._launches - 1)
        return ChildStatus(
            plugin, name, "server", self.state, pid, restarts, self._tier, self._last_exit
        )

    def current(self) -> Conversation | None:
        """The conversation that takes calls right now, if there is one."""
        life = self._life
        if life and not life.is_over and self._record.state == "running":
            return life.conversation
        return None

    async def upcoming(self) -> Conversation | None:
        """Wait for a running process, starting one if idle. None if none is coming."""
        while not self.current() and self.state not in ("ejected", "stopped"):
            self.apply(Cause.START)
            await self._changed.wait()
        return self.current()

    def apply(self, cause: Cause, why: str = "") -> None:
        """Take a step in the restart table, and do what it says."""
        before, now = self._record, trio.current_time()
        self._record, actions = step(
            before, cause, Moment(self._around.policy, now, random.random())
        )
        if self._record is before:
            return
        self._launch_is_due = Action.LAUNCH in actions
        if Action.UNLOAD in actions:
            self.is_offered = False
            self._around.on_tools(self)
        if Action.HALT in actions:
            self.trouble = f"it was {self.state}."
            self._launching.cancel()
            if self._life:
                self._life.end(f"it was {self.state}")
        if self._record.wake_at < float("inf"):
            why = f"{why}; next try in {self._record.wake_at - now:.3g} s".removeprefix("; ")
        self._around.events.emit(self.state, self.key.plugin, self.key.name, why)
        self._changed.ring()
        self._around.changed.ring()

    async def run(self) -> None:
        """Supervise until stopped."""
        while self.state != "stopped":
            if self._launch_is_due:
                self._launch_is_due = False
                await self._launch()
                continue
            record = self._record
            with trio.move_on_at(record.wake_at):
                await self._changed.wait()
            if self._record is record:
                self.apply(Cause.TIMER)

    async def _launch(self) -> None:
        around, settings = self._around, self.settings
        self._launches += 1
        deadline = trio.current_time() + settings.start_timeout
        process = None
        with trio.CancelScope(deadline=deadline) as self._launching:
            process = await around.launcher.launch(self.key.plugin, self._server, settings.sandbox)
        if process is None or isinstance(process, Refusal):
            refusal = process or Refusal(_failure(self._too_slow))
            if not self._was_halted():
                self.trouble = refusal.diagnostic.message
                self._diagnose(refusal.diagnostic)
                self.apply(Cause.REFUSED if refusal.final else Cause.FAILED, "it did not start")
            return
        try:
            self._tier = process.tier
            output = Output(lambda line: around.events.emit("output", *self.key[:2], line))
            life = Life(process, settings, around.limits, around.budget, around.intake, output)
            self._life = life
            if self._was_halted():
                life.end(f"it was {self.state}")
            try:
                ending = await life.run(lambda: self._work(life, deadline))
            except Exception as bug:  # Whatever a child provokes, it ends only that child.
                ending = Ending(await process.kill(), f"plugsup failed on it: {bug!r}", [])
            self._life = None
            life.conversation.peer.close(ending.report)
            self._judge(life, ending)
        finally:
            await process.close()

    async def _work(self, life: Life, deadline: float) -> str:
        """Start the conversation, and keep the catalogue fresh. Return only with a verdict."""
        conversation = life.conversation
        with trio.move_on_at(deadline) as starting:
            agreement = await conversation.open(self._era)
        if starting.cancelled_caught:
            return self._too_slow
        if isinstance(agreement, str):
            return agreement
        self._era = agreement.era
        async with trio.open_nursery() as nursery:
            if agreement.era == "modern" and agreement.announces_changes:
                nursery.start_soon(conversation.listen)
            verdict: str | None = self._too_slow
            with trio.move_on_at(deadline):
                verdict = await self._list(life, agreement.has_tools)
            if verdict is None and not life.is_over:
                self.apply(Cause.READY, f"pid {life.process.pid}, sandbox {self._tier}")
            while verdict is None:
                await conversation.stale.wait()
                conversation.stale = trio.Event()
                began = time.thread_time()
                if fault := await self._list(life, True):
                    self._diagnose(_failure(fault))
                # A list that is costly to read is read that much less often.
                await trio.sleep(RELIST_INTERVAL + 10 * min(time.thread_time() - began, 3))
            nursery.cancel_scope.cancel()
        return verdict or ""

    async def _list(self, life: Life, has_tools: bool) -> str | None:
        catalogue = Catalogue(self.key.plugin, self.prefix)
        patience = self.settings.call_timeout if self.state == "running" else float("inf")
        if has_tools and (
            fault := await life.conversation.fill(catalogue, self._allowance, patience)
        ):
            return fault
        for problem in catalogue.problems:
            self._diagnose(Diagnostic("7.2.2", "tool-invalid", "mcp.json", problem))
        if not life.is_over and (catalogue != self.catalogue or not self.is_offered):
            self.catalogue, self.is_offered = catalogue, True
            self._around.on_tools(self)
        return None

    def _judge(self, life: Life, ending: Ending) -> None:
        self._last_exit = str(ending.exit)
        if self._was_halted():
            return
        self._around.events.emit("exited", *self.key[:2], str(ending))
        if self._era is None:
            # Some old servers die of `server/discover`. The next start opens with `initialize`.
            self._era = "legacy"
            if ending.verdict is None:
                self.apply(Cause.LEFT)
                return
        if life.conversation.has_answered_a_call and not (ending.exit.status or ending.verdict):
            self.apply(Cause.LEFT)
            return
        self.trouble = ending.report
        if self.state == "starting":
            self._diagnose(_failure(" ".join([f"{ending}.", *ending.stderr[-1:]])))
        self.apply(Cause.FAILED, str(ending))

    def _was_halted(self) -> bool:
        """Whether the process in hand is no longer the one that the table speaks of."""
        return self._launch_is_due or self.state in ("ejected", "stopped")

    def _diagnose(self, diagnostic: Diagnostic) -> None:
        message = f"server {printable(self.key.name, 80)!r}: {printable(diagnostic.message)}"
        named = Diagnostic(diagnostic.section, diagnostic.rule, diagnostic.origin, message)
        self._around.events.diagnose(self.key.plugin, self.key.name, named)

    @property
    def _too_slow(self) -> str:
        return f"it did not start within {self.settings.start_timeout:g} s (start_timeout)"


def _failure(message: str) -> Diagnostic:
    return Diagnostic("7.2.2", "connection-failure", "mcp.json", message)
