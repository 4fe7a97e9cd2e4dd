"""A supervised child: it carries out the restart table, and outlasts its processes."""

import math
import random
from collections.abc import Mapping
from typing import TYPE_CHECKING

import trio
from attrs import evolve, field, frozen
from msgspec import Raw

from supervisor.bundle import Diagnostic
from supervisor.ipc import PeerLimits, Valve, Wire
from supervisor.kernel.client.mcp_client import ChildConnection, McpClient
from supervisor.kernel.client.output import ChildOutput
from supervisor.kernel.model.calls import Caller, Client
from supervisor.kernel.model.events import Notifier
from supervisor.kernel.model.restart import (
    Action,
    RestartCause,
    RestartRecord,
    State,
    StepInput,
    step,
)
from supervisor.kernel.servers.instance import ExitReport, Instance
from supervisor.launch import LaunchRefusal, Process
from supervisor.settings import Tier
from supervisor.text import printable

if TYPE_CHECKING:
    from supervisor.kernel.servers.pool import ServerPool

# A network's outages last seconds, which would use up all tries at a process's pace.
REMOTE_PATIENCE = 20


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
    # Who shares it: "" for everyone, or else a workspace or a session.
    scope: str = ""
    cpu_seconds: float | None = None


class Child:
    def __init__(self, family: "ServerPool", scope: str, workspace: str | None) -> None:
        self.scope = scope
        self.workspace = workspace
        self.label, self.leave = family.label, family.leave
        # The report of its last failure.
        self.trouble: str | None = None
        self.was_used = False
        # Unless it is shared, what it lists is for its own callers alone.
        self.resources: dict[str, Raw] | None = None
        # When it last left `idle`.
        self.began = 0.0
        # Since when a process has been on its way.
        self.down_since = 0.0
        self._family = family
        self._record = RestartRecord()
        self._changed = Notifier()
        self._launch_is_due = False
        self._launching = trio.CancelScope()
        self._restarts = 0
        self._life: Instance | None = None
        self._tier: Tier | None = None
        self._limits: Mapping[str, str] = {}
        self._last_exit: str | None = None

    @property
    def state(self) -> State:
        return self._record.state

    def status(self) -> ChildStatus:
        running = self._life.process if self._life else None
        process = running if isinstance(running, Process) else None
        return ChildStatus(
            plugin=self._family.plugin,
            name=self._family.name,
            kind=self._family.kind,
            state=self.state,
            pid=process.pid if process else None,
            restarts=self._restarts,
            sandbox=self._tier,
            last_exit=self._last_exit,
            rss=process.guard.rss if process and process.guard else None,
            limits=self._limits,
            scope=self.scope,
            cpu_seconds=process.guard.cpu_seconds if process and process.guard else None,
        )

    def audience(self) -> dict[Caller, Client]:
        return self._family.audience(self)

    def asked_for_roots(self, caller: Caller | None) -> str | None:
        self._family.narrow(self, caller)
        return self.workspace if self._family.is_granted_workspace else None

    def current(self) -> McpClient | None:
        """The conversation that takes calls right now, if there is one."""
        life = self._life
        if life and not life.is_over and self._record.state == "running":
            return life.conversation
        return None

    async def upcoming(self) -> McpClient | None:
        """Wait for a running process, starting one if idle. None if none is coming."""
        while not self.current() and self.state not in ("ejected", "stopped"):
            self.apply(RestartCause.START)
            await self._changed.wait()
        return self.current()

    def apply(self, cause: RestartCause, why: str = "") -> None:
        """Take a step in the restart table, and do what it says."""
        family, before, now = self._family, self._record, trio.current_time()
        policy = family.around.policy
        if family.is_remote:
            policy = evolve(policy, first_backoff=policy.first_backoff * REMOTE_PATIENCE)
        self._record, actions = step(before, cause, StepInput(policy, now, random.random()))
        if self._record is before:
            return
        self._launch_is_due = Action.LAUNCH in actions
        if before.state not in ("starting", "backoff"):
            self.down_since = now
        if before.state == "idle":
            self.began, self.trouble = now, None
        else:
            self._restarts += self._launch_is_due
        if Action.UNLOAD in actions:
            family.withdraw()
        if Action.HALT in actions:
            verdict = f"it was {'restarted' if cause is RestartCause.RESTART else self.state}"
            self.trouble = f"{verdict}."
            self._launching.cancel()
            if self._life:
                self._life.end(verdict)
        if self._record.wake_at < math.inf:
            why = f"{why}; next try in {self._record.wake_at - now:.3g} s".removeprefix("; ")
        if self.state == "ejected":
            family.provision.audit("ejection", reason=printable(why) or "it was asked for")
        family.around.events.emit(self.state, family.plugin, family.name, why)
        self._changed.notify()
        family.around.changed.notify()

    async def run(self) -> None:
        """Supervise until stopped."""
        family = self._family
        while self.state != "stopped":
            record = self._record
            if self._launch_is_due and family.is_retired:
                self.apply(RestartCause.STOP)  # Its grants may have been revoked.
            elif self._launch_is_due:
                self._launch_is_due = False
                await self._launch()
                if self.state == "idle" and self.scope:
                    family.forget(self)
            else:
                with trio.move_on_at(record.wake_at):
                    await self._changed.wait()
                # Whoever it was for may be long gone. If not, their next call is its trial.
                is_spare = self.state == "ejected" and self.scope and family.around.is_lazy
                if self._record is record:
                    family.forget(self) if is_spare else self.apply(RestartCause.TIMER)

    async def _launch(self) -> None:
        family, around, settings = self._family, self._family.around, self._family.settings
        deadline = trio.current_time() + settings.start_timeout
        started = None
        with trio.CancelScope(deadline=deadline) as self._launching:
            try:
                started = await family.provision.start(around.limits.message_bytes, self.workspace)
            except Exception as bug:  # It must not end the other children.
                started = LaunchRefusal(
                    _failure(f"plugsup failed to start it: {type(bug).__name__}")
                )
        if started is None or isinstance(started, LaunchRefusal):
            refusal = started or LaunchRefusal(_failure(self._too_slow))
            if not self._was_halted():
                self.trouble = refusal.diagnostic.message
                family.provision.audit("launch_refused", reason=printable(self.trouble))
                family.diagnose(refusal.diagnostic)
                self.apply(
                    RestartCause.REFUSED if refusal.final else RestartCause.FAILED,
                    "it did not start",
                )
            return
        process, mask = started.process, started.secrets.mask
        try:
            if isinstance(process, Process) and process.guard:
                self._tier, self._limits = process.tier, process.guard.strengths
            output = ChildOutput(family.provision.overhear, mask)
            limits = around.limits
            wire = Wire(process.stdout, process.stdin, limits.backlog_bytes, family.budget, Valve())
            caps = PeerLimits(limits.message_bytes, limits.nesting, family.requests)
            line = ChildConnection(wire, caps, around.intake, output, started.secrets)
            life = Instance(process, settings, line, family.converse(line, self))
            self._life = life
            if self._was_halted():
                life.end(f"it was {self.state}")
            try:
                ending = await life.run(lambda: self._work(life, deadline))
            except Exception as bug:  # Whatever a child provokes, it ends only that child.
                verdict = mask.text(f"plugsup failed on it: {bug!r}")
                ending = ExitReport(await process.kill(), verdict, [])
            self._life = None
            life.conversation.peer.close(ending.report)
            self._judge(life, ending)
        finally:
            await process.close()

    async def _work(self, life: Instance, deadline: float) -> str:
        """Start the conversation, and keep the lists fresh. Return only with a verdict."""
        family, conversation = self._family, life.conversation
        with trio.move_on_at(deadline) as starting:
            agreement = await conversation.open(family.era)
        if starting.cancelled_caught:
            return self._too_slow
        if isinstance(agreement, str):
            return agreement
        family.era = agreement.era
        async with trio.open_nursery() as nursery:
            nursery.start_soon(conversation.after_handshake)
            await nursery.start(conversation.subscriptions.run, conversation.is_modern)
            verdict: str | None = self._too_slow
            with trio.move_on_at(deadline):
                verdict = await family.listing.fetch(self, life, math.inf)
            if verdict is None and not life.is_over:
                where = f"pid {self.status().pid}, sandbox {self._tier}"
                where = "remote" if family.is_remote else where
                self.apply(RestartCause.READY, ", ".join(filter(None, (where, self.scope))))
                nursery.start_soon(self._rest_when_unused, conversation)
                await family.listing.follow(self, life)
            nursery.cancel_scope.cancel()
        return verdict or ""

    async def _rest_when_unused(self, conversation: McpClient) -> None:
        """It looks four times in each idle_timeout, which spares each call a look at the clock."""
        quiet_looks = 0
        while quiet_looks < 4:
            self.was_used = False
            await trio.sleep(self._family.idle_timeout / 4)
            quiet_looks = 0 if self.was_used or conversation.is_busy else quiet_looks + 1
        self.apply(RestartCause.IDLE)

    def _judge(self, life: Instance, ending: ExitReport) -> None:
        family, is_remote = self._family, self._family.is_remote
        self._last_exit = str(ending) if is_remote else ending.exit.breach or str(ending.exit)
        status = None if is_remote else ending.exit.status
        family.provision.audit("exit", status=status, reason=printable(str(ending)))
        if self._was_halted():
            return
        family.around.events.emit("exited", family.plugin, family.name, str(ending))
        if family.era is None and not is_remote:
            # Some old servers die of `server/discover`. The next start opens with `initialize`.
            family.era = "legacy"
            if ending.verdict is None:
                self.apply(RestartCause.LEFT)
                return
        if life.conversation.has_answered_a_call and not (ending.exit.status or ending.verdict):
            self.apply(RestartCause.LEFT)
            return
        self.trouble = ending.report
        if self.state == "starting":
            family.diagnose(_failure(" ".join([f"{ending}.", *ending.stderr[-1:]])))
        self.apply(RestartCause.FAILED, str(ending))

    def _was_halted(self) -> bool:
        """Whether the process in hand is no longer the one that the table speaks of."""
        return self._launch_is_due or self.state in ("idle", "ejected", "stopped")

    @property
    def _too_slow(self) -> str:
        return f"it did not start within {self._family.settings.start_timeout:g} s (start_timeout)"


def _failure(message: str) -> Diagnostic:
    return Diagnostic("7.2.2", "connection-failure", "mcp.json", message)
