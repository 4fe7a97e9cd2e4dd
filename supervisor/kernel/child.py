"""A supervised child: it carries out the restart table, and outlasts its processes."""

import math
import random
from collections.abc import Callable, Mapping
from typing import NamedTuple

import trio
from attrs import evolve, field, frozen

from supervisor.bundle import Diagnostic
from supervisor.ipc import Budget, Valve
from supervisor.kernel.catalogue import Catalogue
from supervisor.kernel.conversation import Allowance, Conversation
from supervisor.kernel.events import Bell, Events
from supervisor.kernel.handshake import Era
from supervisor.kernel.life import Ending, Life
from supervisor.kernel.listing import Listing
from supervisor.kernel.output import Output
from supervisor.kernel.provision import Provision, Server
from supervisor.kernel.records import Member, Records
from supervisor.kernel.restart import Action, Cause, Moment, Record, State, step
from supervisor.kernel.settings import Limits, RestartPolicy
from supervisor.launch import Launcher, Process, Refusal, Tier
from supervisor.text import printable

# A network's outages last seconds, which would use up all tries at a process's pace.
REMOTE_PATIENCE = 20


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
    # The memory of its whole tree, as last seen.
    rss: int | None = None
    # Whether each of its limits is "hard" or "soft".
    limits: Mapping[str, str] = field(factory=dict, hash=False)


@frozen
class Surroundings:
    """What the children of a kernel share; `budget`, those of one plugin."""

    launcher: Launcher
    records: Records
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
        member: Member,
        server: Server,
        prefix: str,
        allowance: Allowance,
        surroundings: Surroundings,
    ) -> None:
        self.key = key = ChildKey(member.plugin.name, server.name)
        self.settings = settings = member.settings
        self.prefix = prefix
        self.label = f"Plugin {key.plugin}, server {printable(key.name, 80)}"
        self.is_offered = False
        # The report of its last failure.
        self.trouble: str | None = None
        self._provision = Provision(
            member, server, surroundings.launcher, surroundings.records, surroundings.events
        )
        self._policy = policy = surroundings.policy
        if self._provision.is_remote:
            self._policy = evolve(policy, first_backoff=policy.first_backoff * REMOTE_PATIENCE)
        is_pinned = self._provision.is_remote if settings.pin is None else settings.pin
        self.listing = Listing(
            member,
            server.name if is_pinned else None,
            prefix,
            allowance,
            self._complain,
            self._provision.audit,
            self._offer,
        )
        self._around = surroundings
        self._record = Record()
        self._changed = Bell()
        self._launch_is_due = False
        self._launching = trio.CancelScope()
        self._launches = 0
        self._life: Life | None = None
        self._era: Era | None = None
        self._tier: Tier | None = None
        self._limits: Mapping[str, str] = {}
        self._last_exit: str | None = None

    @property
    def state(self) -> State:
        return self._record.state

    @property
    def catalogue(self) -> Catalogue | None:
        return self.listing.catalogue

    def status(self) -> ChildStatus:
        running = self._life.process if self._life else None
        process = running if isinstance(running, Process) else None
        return ChildStatus(
            plugin=self.key.plugin,
            name=self.key.name,
            kind="remote" if self._provision.is_remote else "server",
            state=self.state,
            pid=process.pid if process else None,
            restarts=max(0, self._launches - 1),
            sandbox=self._tier,
            last_exit=self._last_exit,
            rss=process.guard.rss if process and process.guard else None,
            limits=self._limits,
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
        self._record, actions = step(before, cause, Moment(self._policy, now, random.random()))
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
        if self._record.wake_at < math.inf:
            why = f"{why}; next try in {self._record.wake_at - now:.3g} s".removeprefix("; ")
        if self.state == "ejected":
            self._provision.audit("ejection", reason=printable(why) or "it was asked for")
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
        started = None
        with trio.CancelScope(deadline=deadline) as self._launching:
            started = await self._provision.start(around.limits.message_bytes)
        if started is None or isinstance(started, Refusal):
            refusal = started or Refusal(_failure(self._too_slow))
            if not self._was_halted():
                self.trouble = refusal.diagnostic.message
                self._provision.audit("launch_refused", reason=printable(self.trouble))
                self._diagnose(refusal.diagnostic)
                self.apply(Cause.REFUSED if refusal.final else Cause.FAILED, "it did not start")
            return
        process, mask = started.process, started.secrets.mask
        try:
            if isinstance(process, Process) and process.guard:
                self._tier, self._limits = process.tier, process.guard.strengths
            output = Output(lambda line: around.events.emit("output", *self.key[:2], line), mask)
            life = Life(started, settings, around.limits, around.budget, around.intake, output)
            self._life = life
            if self._was_halted():
                life.end(f"it was {self.state}")
            try:
                ending = await life.run(lambda: self._work(life, deadline))
            except Exception as bug:  # Whatever a child provokes, it ends only that child.
                ending = Ending(
                    await process.kill(), mask.text(f"plugsup failed on it: {bug!r}"), []
                )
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
                verdict = await self.listing.fetch(life, agreement.has_tools, math.inf)
            if verdict is None and not life.is_over:
                where = f"pid {self.status().pid}, sandbox {self._tier}"
                self.apply(Cause.READY, "remote" if self._provision.is_remote else where)
            if verdict is None:
                await self.listing.follow(life)
            nursery.cancel_scope.cancel()
        return verdict or ""

    def _offer(self, is_news: bool) -> None:
        if is_news or not self.is_offered:
            self.is_offered = True
            self._around.on_tools(self)

    def _judge(self, life: Life, ending: Ending) -> None:
        is_remote = self._provision.is_remote
        self._last_exit = str(ending) if is_remote else ending.exit.breach or str(ending.exit)
        self._provision.audit(
            "exit", status=None if is_remote else ending.exit.status, reason=printable(str(ending))
        )
        if self._was_halted():
            return
        self._around.events.emit("exited", *self.key[:2], str(ending))
        if self._era is None and not is_remote:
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

    def _complain(self, rule: str, message: str) -> None:
        self._diagnose(Diagnostic("7.2.2", rule, "mcp.json", message))

    def _diagnose(self, diagnostic: Diagnostic) -> None:
        message = f"server {printable(self.key.name, 80)!r}: {printable(diagnostic.message)}"
        named = Diagnostic(diagnostic.section, diagnostic.rule, diagnostic.origin, message)
        self._around.events.diagnose(self.key.plugin, self.key.name, named)

    @property
    def _too_slow(self) -> str:
        return f"it did not start within {self.settings.start_timeout:g} s (start_timeout)"


def _failure(message: str) -> Diagnostic:
    return Diagnostic("7.2.2", "connection-failure", "mcp.json", message)
