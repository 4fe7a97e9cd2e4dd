"""A whole run: the daemon's lives, the agents' traffic, and the faults as they fall due."""

import math
import random
import sys
import time
from collections import Counter, deque
from contextlib import ExitStack, nullcontext

import psutil
import trio

from bench.soak import leaks
from bench.soak.agent import Agent
from bench.soak.cast import ROLES, Role, Stage
from bench.soak.daemon import Daemon
from bench.soak.faults import DAEMON_KILL, KINDS
from bench.soak.findings import BreachError, Findings, eventually
from bench.soak.ledger import DAEMON, Ledger
from bench.soak.member import Member
from bench.soak.schedule import Fault, plan_faults, plan_kills

ID_TYPES = (int, int, str, str)
# Each agent sends a burst of calls this often, unless too many are in flight.
BURST, BURST_SECONDS, IN_FLIGHT = 4, 0.1, 64
CENSUS_SECONDS, PROGRESS_SECONDS = 60, 10
# From a life's last census to its kill, so that the kill meets faults under way.
LAST_SECONDS = 0.5


class Soak:
    def __init__(self, stage: Stage, duration: float, seed: int, sandbox: str, broken: str | None):
        self.stage, self.duration, self.seed = stage, duration, seed
        self.findings = Findings()
        self.ledger = Ledger(self.findings)
        self.daemon = Daemon(stage, sandbox, broken)
        self.agents: list[Agent] = []
        self.members: dict[str, Member] = {}
        self.lives: list[leaks.Vitals] = []
        self.tiers: set[str] = set()
        self.begun: list[Fault] = []
        self.injected: Counter[str] = Counter()
        self.seen: Counter[str] = Counter()
        self.seconds: Counter[str] = Counter()
        self.outcomes: Counter[str] = Counter()
        # For changes to the plugins' files and the config.
        self.editing = trio.Lock()
        self._faults = plan_faults(seed, duration)
        self._queues = {role: deque(f for f in self._faults if f.role == role) for role in ROLES}
        self._began = math.inf
        self._traffic = trio.CancelScope()
        self._outage = ExitStack()

    @property
    def elapsed(self) -> float:
        return max(0, time.monotonic() - self._began)

    @property
    def _is_over(self) -> bool:
        """A slow machine leaves faults out, but no kind of them."""
        return self.elapsed >= self.duration and all(self.seen[kind] for kind in KINDS)

    def new_agent(self, id_type: type) -> Agent:
        return Agent(self.daemon, self.ledger, id_type)

    async def run(self) -> None:
        leaks.adopt_orphans()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._live_all, nursery)
                nursery.start_soon(self._watch)
                await self.findings.enough.wait()
                nursery.cancel_scope.cancel()
        except* BreachError as breaches:
            self._note(breaches)
        finally:
            leaks.end_all()
        self._audit()

    async def _live_all(self, nursery: trio.Nursery) -> None:
        for end in (*plan_kills(self.seed, self.duration), math.inf):
            self.members = {role.name: Member(role, self) for role in ROLES}
            async with trio.open_nursery() as life:
                await life.start(self.daemon.live, self._hear)
                try:
                    await self._open(nursery)
                    await self._live_until(end)
                    if end == math.inf:
                        await self._settle()
                    else:
                        life.start_soon(self._inject_until, math.inf)
                        await trio.sleep(LAST_SECONDS)
                finally:
                    self._outage.enter_context(self.ledger.excusing(DAEMON))
                tree = psutil.Process(self.daemon.pid).children(recursive=True)
                self.injected[DAEMON_KILL] += 1
                life.cancel_scope.cancel()
            await leaks.await_end(tree + leaks.orphans(self.daemon.started))
            self.seen[DAEMON_KILL] += 1
        nursery.cancel_scope.cancel()

    async def _open(self, nursery: trio.Nursery) -> None:
        """The agents of the first life stay through all the others."""
        self.lives.append(leaks.Vitals(self.daemon.pid))
        is_first = not self.agents
        for id_type in ID_TYPES * is_first:
            self.agents.append(self.new_agent(id_type))
            await nursery.start(self.agents[-1].run)
        async with trio.open_nursery() as starts:
            for member in self.members.values():
                starts.start_soon(member.start)
        self._outage.close()
        await self._census()
        if is_first:
            self._began = time.monotonic()
            nursery.start_soon(self._keep_busy)

    async def _live_until(self, end: float) -> None:
        while self.elapsed < end and any(self._queues.values()) and not self._is_over:
            pause = self.elapsed + CENSUS_SECONDS
            await self._inject_until(min(end, pause if pause < self.duration else math.inf))
            await self._census()

    async def _inject_until(self, end: float) -> None:
        """Each child takes its faults in turn, and so late if it is still busy with the last."""

        async def work(member: Member, queue: deque[Fault]) -> None:
            while queue and max(queue[0].due, self.elapsed) < end and not self._is_over:
                await trio.sleep(max(0, queue[0].due - self.elapsed))
                await self._inject(member, queue)

        async with trio.open_nursery() as nursery:
            for member in self.members.values():
                nursery.start_soon(work, member, self._queues[member.role])
            if end < math.inf:
                await trio.sleep(max(0, end - self.elapsed))

    async def _inject(self, member: Member, queue: deque[Fault]) -> None:
        """One that the daemon's kill cuts short stays in the queue, for the next life."""
        fault = queue[0]
        kind = KINDS[fault.kind]
        member.check_peace()
        self.begun.append(fault)
        self.injected[fault.kind] += 1
        began = member.provoked = time.monotonic()
        excuse = self.ledger.excusing(member.role) if kind.is_fatal else nullcontext()
        try:
            with excuse:
                await kind.inject(member)
        except* BreachError as breaches:
            self._note(breaches, f"{fault.kind} of {member.role.name} at {fault.due:.2f} s: ")
        else:
            self.seen[queue.popleft().kind] += 1
            self.seconds[fault.kind] += time.monotonic() - began
            return
        await trio.sleep_forever()

    async def _census(self) -> None:
        await self.lives[-1].census(len(ROLES), self.daemon.started)
        status = await self.daemon.command("status")
        for member in self.members.values():
            member.check_peace()
        if [child["state"] for child in status["children"]] != ["running"] * len(ROLES):
            raise BreachError("stayed-down", f"the status is {status['children']}")
        self._audit()

    async def _settle(self) -> None:
        self._traffic.cancel()
        if not await eventually(lambda: not self.ledger.pending):
            raise BreachError("lost-reply", f"unanswered: {list(self.ledger.pending.values())}")

    async def _keep_busy(self) -> None:
        chance = random.Random(self.seed)
        weights = [3 if role.group == "control" else 1 for role in ROLES]
        with self._traffic:
            while True:
                agent = chance.choice(self.agents)
                for role in chance.choices(ROLES, weights, k=BURST):
                    if len(agent.waiting) < IN_FLIGHT:
                        agent.call(role)
                await trio.sleep(BURST_SECONDS / len(self.agents))

    async def _watch(self) -> None:
        for second in range(1, sys.maxsize):
            await trio.sleep(1)
            leaks.orphans(self.daemon.started)
            for life in self.lives[-1:]:
                life.sample()
            if second % PROGRESS_SECONDS == 0 and self.lives:
                print(self._progress(), file=sys.stderr, flush=True)

    def _progress(self) -> str:
        return (
            f"{self.elapsed:5.0f} s: {self.seen.total():,} of {len(self._faults):,} faults, "
            f"{self.ledger.sent:,} requests, {self.outcomes['recovered']:,} recoveries, "
            f"{self.outcomes['came back after an ejection']:,} ejections; "
            f"daemon {len(self.lives)} has {self.lives[-1].memory / leaks.MIB:.1f} MiB"
        )

    def _hear(self, entry: dict) -> None:
        kind, message = entry["kind"], entry["message"]
        if kind in ("running", "exited", "backoff", "ejected", "idle"):
            self.members[entry["plugin"]].hear(kind, message)
        elif kind == "notice" and message.startswith("a connection failed"):
            self.findings.add("daemon-failed", message)

    def _audit(self) -> None:
        def records(role: Role) -> str:
            path = self.stage.data(role) / "records"
            return path.read_text().rpartition("\n")[0] if path.exists() else ""

        self.ledger.audit((role, records(role)) for role in ROLES)

    def _note(self, breach: BaseException, context: str = "") -> None:
        if isinstance(breach, BaseExceptionGroup):
            for each in breach.exceptions:
                self._note(each, context)
        else:
            self.findings.add(breach.args[0], context + breach.args[1], is_final=True)
