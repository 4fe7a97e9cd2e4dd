"""One run from its beginning to its end: resume, extensions, turns, finalizers, checkpoint."""

import functools
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import trio
from attrs import evolve, field, frozen

from supervisor.agent import records, resume
from supervisor.agent.batch import ToolBatch
from supervisor.agent.call_handler import LoopCallHandler
from supervisor.agent.checkpoint import Checkpoints, send_commands
from supervisor.agent.child_runs import ChildRuns
from supervisor.agent.journal import MemoryJournal
from supervisor.agent.keys import mask_keys
from supervisor.agent.models.interface import ModelError
from supervisor.agent.prompt import PromptPrefix
from supervisor.agent.state import RunState
from supervisor.agent.turns import TurnRunner, loop_message
from supervisor.agent.utf8 import replace_surrogates
from supervisor.agent.values import (
    COMPLETED,
    CONTROLLED,
    FAILED,
    INTERRUPTED,
    PARKED,
    Result,
    RunError,
)
from supervisor.extproto import methods
from supervisor.extproto.messages import Outcome
from supervisor.extproto.values import Message, RunInfo
from supervisor.kernel import Caller
from supervisor.kernel.runs.participants import ExtensionError, HostParticipant
from supervisor.kernel.runs.run import CLOSE_TIMEOUT, Run

# Unlike a client of the gateway, a run has nobody to tell that a server has come late.
LIST_WAIT = 60
_LOST = "The run was interrupted during {}. Its outcome is unknown; it was not made again."
_EXPECTED = RunError, ModelError, ExtensionError, OSError


@frozen
class RunRequest:
    """What one run is asked to do. `round` is set if the prompt is a child's task."""

    prompt: str | None
    round: int | None = None
    commands: Mapping[str, Any] = field(factory=dict)
    is_control_only: bool = False


class AgentLoop:
    def __init__(self, state: RunState, order: RunRequest) -> None:
        self._state, self._order, self._session = state, order, state.session
        # The history as it was found: its view, and its length.
        self._restored, self._known = state.session.view(), len(state.session.messages)
        # An answer is no new request, so the work goes on as it stood.
        is_asked = bool(state.session.question or state.session.asking_child)
        self._goes_on = is_asked or not order.prompt
        self._children = ChildRuns(
            state, lambda s, text, n: AgentLoop(s, RunRequest(text, n)).run()
        )
        self._conductor = LoopCallHandler(state, self._children)
        self._replies: dict[str, Any] = {}
        self._reason, self._final, self._failure = INTERRUPTED, "", ""

    async def run(self) -> Result:
        state, session = self._state, self._session
        try:
            if not self._stands():
                self._begin()
                await self._attend()
        except _EXPECTED as fault:
            self._fail(fault)
        finally:
            state.emit("end", self._reason, is_error=bool(self._failure))
        return Result(
            *(session.id, self._reason, self._final, self._failure, session.question),
            *(self._replies, tuple(state.notes), session.goal, state.turns, state.usage),
            *(tuple(state.traces), tuple(session.messages)),
            tuple(session.journal.lines) if isinstance(session.journal, MemoryJournal) else (),
        )

    def _stands(self) -> bool:
        """Whether a resume has nothing to do but repeat the question, or the answer."""
        session, order = self._session, self._order
        if order.prompt or order.commands or order.is_control_only:
            return False
        if session.question:
            self._reason = PARKED
        elif session.verdict == COMPLETED:
            self._reason, self._final = COMPLETED, session.answer
        return self._reason != INTERRUPTED

    async def _attend(self) -> None:
        try:
            async with self._attended() as run:
                await self._conduct(run)
        except _EXPECTED as fault:
            self._fail(fault)
        finally:
            with suppress(OSError), trio.CancelScope(shield=True):
                with trio.move_on_after(3 * CLOSE_TIMEOUT):
                    await self._children.await_all()
                self._session.write(
                    records.End(self._reason, replace_surrogates(self._failure[:500]))
                )
                await self._session.journal.sync()

    def _begin(self) -> None:
        """A resume that is refused leaves the log as it was."""
        state, session, order = self._state, self._session, self._order
        setup, before = state.setup, session.begin
        seams, models = setup.seams, [setup.seams.model, *setup.fallbacks]
        if session.runs and not state.parent and before.model not in [m.name for m in models]:
            raise RunError(f"the run was with {before.model}. Name it as the model or a fallback")
        if not (self._restored or order.prompt or order.is_control_only):
            raise RunError("nothing has been asked in this run. Give it a prompt")
        if not state.accepts_unknown:
            resume.refuse_unknown(session, self._goes_on)
        mask_keys(setup.kernel, *models)
        if not session.has_header:
            where, task = (
                replace_surrogates(setup.kernel.workspace or ""),
                replace_surrogates(order.prompt or "")[:200],
            )
            session.write(records.Header(records.VERSION, where, task))
        definition, goal = seams.definition or before.definition, seams.goal or before.goal
        session.write(
            records.Begin(
                time.time(),
                seams.model.name,
                replace_surrogates(definition),
                replace_surrogates(goal),
            )
        )
        if not self._stop_at_once():
            self._take_prompt()
        state.emit("start", session.id, seams.model.name)

    def _stop_at_once(self) -> str:
        """The stop reason of a run that only takes commands, or nothing."""
        if self._order.is_control_only:
            return CONTROLLED
        return PARKED if self._order.prompt is None and self._session.question else ""

    def _take_prompt(self) -> None:
        """Before the plugins are awaited, so that no stop from now on loses it."""
        session, prompt, child = self._session, self._order.prompt, self._session.asking_child
        if prompt and child:
            session.write(records.Relayed(child, replace_surrogates(prompt)))
        lost = resume.close_open_calls(session, self._goes_on)
        if prompt and not child:
            session.say(Message("user", prompt), self._order.round)
        for call in lost:
            session.say(loop_message(_LOST.format(call)))

    async def self_gated(self) -> list[str]:
        """Extensions say so for each run, so this begins one and ends it."""
        self._session.goal = self._state.setup.seams.goal
        async with self._attended() as run:
            return [each.tool.name for each in run.tools() if each.is_self_gated]

    @asynccontextmanager
    async def _attended(self) -> AsyncIterator[Run]:
        kernel, session = self._state.setup.kernel, self._session
        owner = session.id or secrets.token_hex(16)
        caller = Caller("agent", owner, kernel.workspace)
        complete_info, folder = functools.partial(self._info, owner=owner), session.journal.folder
        with kernel.session(caller):
            async with kernel.agent_run(caller, complete_info, self._conductor, folder) as run:
                await kernel.wait_for_lists(caller, LIST_WAIT)
                await run.refresh()
                yield run

    def _info(self, info: RunInfo, owner: str) -> RunInfo:
        state, session, setup = self._state, self._session, self._state.setup
        services = (
            name for name in methods.SERVICES if setup.can_park or name != methods.PARK.name
        )
        return evolve(
            info,
            owner=owner,
            front="agent",
            session_id=session.id,
            limits=setup.seams.limits,
            depth=state.depth,
            durable=bool(session.id),
            goal=session.goal,
            services=tuple(services),
            delegates=tuple(setup.delegates),
        )

    async def _conduct(self, run: Run) -> None:
        state, checkpoints = self._state, Checkpoints(self._session, run)
        calls = ToolBatch(state, run, self._conductor, self._children, PromptPrefix(state, run))
        turns = TurnRunner(calls, checkpoints)
        try:
            await turns.tell(methods.RUN_START, run.info)
            if self._session.runs > 1:
                await checkpoints.restore()
            if self._restored:
                turns.announced = self._known
                await turns.observe("restore", self._restored)
            await send_commands(run, self._order.commands, self._replies)
            reason = self._stop_at_once() or await self._open(calls, turns)
            while not reason:
                reason = await turns.take()
            self._reason, self._final = reason, turns.final
        except _EXPECTED as fault:
            self._fail(fault)
        except trio.Cancelled:
            with trio.move_on_after(CLOSE_TIMEOUT, shield=True), suppress(*_EXPECTED):
                await self._finalize(run, turns, checkpoints)
            raise
        await self._finalize(run, turns, checkpoints)

    async def _open(self, calls: ToolBatch, turns: TurnRunner) -> str:
        """All that comes before the first turn. Returns a stop reason, or nothing to go on."""
        session, order = self._session, self._order
        if order.prompt:
            await turns.observe(
                "external_input", [Message("user", replace_surrogates(order.prompt))]
            )
        await turns.add(())
        if not (self._goes_on and session.system.text):
            await calls.prefix.recall(replace_surrogates(order.prompt or session.messages[0].text))
        await calls.prefix.renew()
        if reason := await turns.control():
            return reason
        if session.open:
            traces, terminates = await calls.make()
            await turns.add(())
            return await turns.settle(traces, terminates)
        if order.prompt is None and session.verdict:
            await turns.add(
                [loop_message("The run has been resumed, with its limits renewed. Go on.")]
            )
        elif session.messages[-1].role == "assistant":  # It was killed before it was judged.
            turns.final = session.answer
            return await turns.judge()
        return ""

    async def _finalize(self, run: Run, turns: TurnRunner, checkpoints: Checkpoints) -> None:
        state = self._state
        outcome = Outcome(self._final, self._reason, self._failure, state.turns, state.usage)
        for part in reversed(run.participants(methods.RUN_FINALIZER)):
            if (answer := await part.ask(methods.RUN_FINALIZER, outcome)) and answer.error:
                if isinstance(part, HostParticipant):
                    raise RunError(f"{part.name} could not finalize the run: {answer.error}")
                state.note(answer.error, part.name)
        await checkpoints.save()
        await turns.tell(methods.RUN_END, outcome)

    def _fail(self, fault: Exception) -> None:
        """The first failure is the cause of any others."""
        if not self._failure:
            self._reason = fault.stop_reason if isinstance(fault, RunError) else FAILED
            self._failure = str(fault) or repr(fault)
