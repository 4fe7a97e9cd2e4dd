"""A run's children: forks of itself, which may be durable, and delegates, which never are."""

import itertools
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

from attrs import evolve, frozen

from supervisor.agent import records
from supervisor.agent.journal import Journal, MemoryJournal
from supervisor.agent.session import AgentSession
from supervisor.agent.setup import AgentSetup
from supervisor.agent.state import RunState
from supervisor.agent.values import FAILED, PARKED, UNKNOWN, Result, RunError
from supervisor.extproto.requests import Fork, Forked
from supervisor.kernel import Call
from supervisor.kernel.model.events import Notifier
from supervisor.kernel.runs.registry import RegistrationError
from supervisor.text import printable

MAX_DEPTH = 8
MAX_ROUNDS = 16

# Runs the loop, with a prompt or without, and the round that the prompt is the task of.
RunChild: TypeAlias = Callable[[RunState, str | None, int | None], Awaitable[Result]]


@frozen
class _ChildRun:
    setup: AgentSetup
    id: str
    journal: AbstractContextManager[Journal]


class ChildRuns:
    def __init__(self, state: RunState, conduct: RunChild) -> None:
        self._state, self._conduct = state, conduct
        # The calls that stay open, for their children to be resumed.
        self.suspended: set[str] = set()
        self._memories: dict[str, dict[str, MemoryJournal]] = {}
        self._busy: set[str] = set()
        self._ended = Notifier()
        self._forks = itertools.count(1)

    async def fork(self, task: str, agent: str) -> Result:
        """For the host's own code. No call stands for it, so it is not taken up on a resume."""
        name = f"{self._state.session.runs}-fork-{next(self._forks)}"
        try:
            child = self._child(agent, name, MemoryJournal(), can_park=False)
            with child.journal as journal:
                return await self._conduct(self._state_of(child, journal), task, 0)
        except (RunError, OSError) as fault:
            return Result("", FAILED, failure=str(fault))

    async def serve(self, asked: Fork, call: Call) -> Forked:
        """Raises RunError."""
        invocation = self._state.session.invocation_of(call)
        if call.id in self._busy or call.id in self.suspended:
            raise RunError("this call's child is at work, or is waiting")
        if not (asked.task.strip() and 0 <= asked.round < MAX_ROUNDS):
            raise RunError(f"a fork needs a task, and a round below {MAX_ROUNDS}")
        memory = self._memories.setdefault(call.id, {}).setdefault(asked.agent, MemoryJournal())
        # A parked child is resumed by making its call again.
        own = None if call.chain else self._state.session.open[call.id]
        child = self._child(asked.agent, invocation, memory, bool(own and not own.has_acted))
        if own and child.id and not own.has_forked:
            self._state.session.write(records.Forked(invocation))
        elif own and not (child.id or own.has_acted):
            self._state.session.write(records.Acted(invocation))
        self._busy.add(call.id)
        try:
            with child.journal as journal:
                state = self._state_of(child, journal)
                if known := state.session.rounds.get(asked.round):
                    return Forked(known[1], known[0])
                if asked.round in state.session.rounds:
                    if answer := own.relayed if own else None:
                        self._state.session.write(records.Relayed(invocation, None))
                    result = await self._conduct(state, answer, None)
                else:
                    result = await self._conduct(state, asked.task, asked.round)
        finally:
            self._busy.discard(call.id)
            self._ended.notify()
        self._suspend_if_stuck(call, invocation, result)
        return Forked(result.final, result.stop_reason, result.failure)

    async def await_all(self) -> None:
        """A child runs in its extension's task, and so may still be closing when its call has."""
        while self._busy:
            await self._ended.wait()

    def release(self, call: Call) -> None:
        self._memories.pop(call.id, None)

    def _suspend_if_stuck(self, call: Call, invocation: str, result: Result) -> None:
        session = self._state.session
        if result.stop_reason not in (PARKED, UNKNOWN):
            return
        self.suspended.add(call.id)
        if result.stop_reason == UNKNOWN:
            self._state.fault = RunError(f"in a child run, {result.failure}", UNKNOWN)
        elif not session.question:  # Or else it asks again, when this one has been answered.
            session.write(records.Parked(result.question, invocation))

    def _child(self, agent: str, name: str, memory: MemoryJournal, can_park: bool) -> _ChildRun:
        setup, parent = self._state.setup, self._state.session
        if self._state.depth >= MAX_DEPTH:
            raise RunError(f"runs are nested {MAX_DEPTH} deep")
        if agent not in ("", "self"):
            return _ChildRun(evolve(self._delegate(agent), can_park=False), "", nullcontext(memory))
        store = setup.seams.session if parent.id else None
        seams = setup.seams.for_child(parent.begin.definition)
        setup = evolve(setup, seams=seams, can_park=setup.can_park and can_park and bool(store))
        id = f"{parent.id}/{name}" if store else ""
        return _ChildRun(setup, id, store.open(id, True) if store else nullcontext(memory))

    def _delegate(self, agent: str) -> AgentSetup:
        delegates = self._state.setup.delegates
        if agent not in delegates:
            known = ", ".join(["self", *delegates])
            raise RunError(f"there is no agent {printable(agent, 100)!r}. There are: {known}")
        try:
            return delegates[agent]()
        except RegistrationError as fault:
            raise RunError(f"the agent {agent} cannot run: {fault}") from None

    def _state_of(self, child: _ChildRun, journal: Journal) -> RunState:
        parent, session = self._state, AgentSession(child.id, journal)
        return RunState(
            child.setup, session, parent.on_event, parent.checker, parent, parent.accepts_unknown
        )
