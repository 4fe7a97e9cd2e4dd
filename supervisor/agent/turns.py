"""The turns of one run, each in this order:

step gate > turn-start hooks > limits > step interceptors > steering > view > compaction > model
> tools > turn-end hooks > batch interceptors > controllers > stop interceptors > follow-ups
"""

import secrets
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any

from attrs import evolve

from supervisor.agent import records
from supervisor.agent.batch import ToolBatch
from supervisor.agent.checkpoint import Checkpoints
from supervisor.agent.compaction import Compactor
from supervisor.agent.models.history import CALL_ID
from supervisor.agent.models.interface import ModelError, ModelReply, ModelRequest
from supervisor.agent.setup import MessageSource, call_seam
from supervisor.agent.utf8 import replace_surrogates
from supervisor.agent.values import COMPLETED, LOOP_SOURCE, PARKED, TERMINATED, UNFINISHED
from supervisor.extproto import messages as m
from supervisor.extproto import methods
from supervisor.extproto.methods import Method
from supervisor.extproto.values import Message, ToolUse, Trace
from supervisor.kernel.runs.participants import Participant
from supervisor.kernel.runs.run import attributed_messages
from supervisor.text import printable

WRAP_UP = (
    "This run has reached its limit ({}), and no more tools can be called. Give your best answer "
    "now, and say what is left undone."
)


class TurnRunner:
    """Each method that returns a text returns a stop reason, which is empty to go on."""

    def __init__(self, batch: ToolBatch, checkpoints: Checkpoints) -> None:
        self._batch, self._checkpoints = batch, checkpoints
        self._state, self._run, self._session = batch.state, batch.run, batch.state.session
        self._seams = batch.state.setup.seams
        self._compactor = Compactor(self._state, self._run)
        self._reopenings: Counter[str] = Counter()
        # How many of the history's messages the observers know.
        self.announced = 0
        self.final = ""

    async def take(self) -> str:
        state, run = self._state, self._run
        await run.refresh()
        state.turns += 1
        self.final = ""
        if self._seams.step:
            await call_seam("step", self._seams.step, state.step())
        state.emit("turn", str(state.turns))
        await self.tell(methods.TURN_START, state.step())
        if ceiling := await self._ceiling():
            self._batch.conductor.is_wrapping_up = True
            await self.add([loop_message(WRAP_UP.format(ceiling))])
        else:
            await self.add(
                [
                    *run.take_pending_contexts(),
                    *await run.collect_contexts(methods.STEP_INTERCEPTOR, state.step()),
                ]
            )
        await self._drain("steering", self._seams.steering)
        reply = await self._ask_model(may_call=not ceiling)
        self._session.say(message := _with_own_ids(reply.message, self._session.call_ids))
        await self.add(())
        if ceiling or not message.calls:
            self.final = replace_surrogates(message.text)
        traces, terminates = await self._batch.make()
        if traces and all(each.allowed and each.bookkeeping for each in traces):
            state.bookkeeping_turns += 1
        await self.add(())
        await self.tell(methods.TURN_END, state.step())
        stopped = await self.settle(traces, terminates)
        is_cut_off = reply.is_cut_off and not traces
        if reason := ceiling or stopped or ("max_tokens" if is_cut_off else ""):
            return reason
        return "" if traces else await self.judge()

    async def settle(self, traces: list[Trace], terminates: bool) -> str:
        state, run = self._state, self._run
        if state.fault:
            raise state.fault
        if self._session.question:
            return PARKED
        if terminates or run.must_terminate:
            return TERMINATED
        if traces:
            added = await run.collect_contexts(methods.BATCH_INTERCEPTOR, m.Batch(tuple(traces)))
            await self.add([*run.take_pending_contexts(), *added])
        reason = await self.control()
        await self._checkpoints.save()
        return reason

    async def control(self) -> str:
        for part in self._run.participants(methods.RUN_CONTROLLER):
            answer = await part.ask(methods.RUN_CONTROLLER, self._state.step())
            if answer and answer.stop_reason:
                return _reason(part, answer.stop_reason)
        return ""

    async def judge(self) -> str:
        """A final answer stands, unless an extension or the person has more to say."""
        state = self._state
        for part in self._run.participants(methods.STOP_INTERCEPTOR):
            attempt = self._reopenings[part.owner]
            finish = m.Finish(self.final, state.turns, tuple(state.traces), attempt)
            if not (answer := await part.ask(methods.STOP_INTERCEPTOR, finish)):
                continue
            if answer.note:
                state.note(answer.note, part.name)
            if injected := attributed_messages(part, answer.inject):
                self._reopenings[part.owner] += 1
                await self.add(injected, is_external=True)
                break
            if answer.stop_reason:
                return _reason(part, answer.stop_reason)
        else:
            is_steered = await self._drain("steering", self._seams.steering)
            if not (is_steered or await self._drain("follow_up", self._seams.follow_up)):
                return COMPLETED
        await self._checkpoints.save()
        return ""

    async def add(self, messages: Iterable[Message], is_external: bool = False) -> None:
        """Log them, and tell the observers of all that is new in the history."""
        messages = [evolve(each, text=replace_surrogates(each.text)) for each in messages]
        for message in messages:
            self._session.say(message)
        if is_external:
            await self.observe("external_input", messages)
        new, self.announced = self._session.messages[self.announced :], len(self._session.messages)
        for message in new:
            await self.tell(methods.MESSAGE_END, message)
        if new:
            await self.observe("append", new)

    async def observe(self, phase: m.Phase, messages: Iterable[Message]) -> None:
        await self.tell(
            methods.RUN_OBSERVER, m.Observation(phase, self._state.turns, tuple(messages))
        )

    async def tell(self, point: Method[Any, m.Nothing], message: object) -> None:
        for part in self._run.participants(point):
            await part.ask(point, message)

    async def _ceiling(self) -> str:
        state = self._state
        if state.turns - state.bookkeeping_turns > self._seams.limits.max_turns:
            return "max_turns"
        if state.calls_left <= 0:
            return "max_tool_calls"
        return "budget_exhausted" if await state.is_exhausted() else ""

    async def _drain(self, seam: str, queue: MessageSource | None) -> bool:
        texts = [text for text in await call_seam(seam, queue) or () if text] if queue else []
        if texts:
            await self.add([Message("user", text) for text in texts], is_external=True)
        return bool(texts)

    async def _ask_model(self, may_call: bool) -> ModelReply:
        await self._batch.prefix.renew()
        view, attempt = await self._view(), 0
        if await self._compactor.if_full(view):
            view = await self._rebased()
        while True:
            try:
                return await self._request(view, may_call)
            except ModelError as fault:
                if not (fault.is_too_long and await self._compactor.squeeze(view, attempt)):
                    raise
            view, attempt = await self._rebased(), attempt + 1

    async def _rebased(self) -> tuple[Message, ...]:
        await self.observe("rebase", self._session.view())
        return await self._view()

    async def _view(self) -> tuple[Message, ...]:
        view = self._session.view()
        for part in self._run.participants(methods.NATIVE_CONTEXT_CONTRIBUTOR):
            if answer := await part.ask(methods.NATIVE_CONTEXT_CONTRIBUTOR, m.View(view)):
                view = view if answer.messages is None else tuple(answer.messages)
                view += tuple(attributed_messages(part, answer.append))
        return view

    async def _request(self, view: tuple[Message, ...], may_call: bool) -> ModelReply:
        state, session, plain = self._state, self._session, self._session.view()
        pairs = enumerate(zip(view, plain, strict=False))
        kept = next((at for at, (a, b) in pairs if a != b), min(len(view), len(plain)))
        await self.observe("request", view)
        await self.tell(methods.REQUEST, m.View(view))
        session.write(records.Request(may_call, None if view == plain else kept, view[kept:]))
        request = ModelRequest(
            session.system.text, view, session.tools, may_call, passing=len(view) - kept
        )
        reply = await state.complete(
            request,
            lambda text: state.emit("retract") if text is None else state.emit("text", text),
        )
        state.model = reply.model
        self._compactor.calibrate(view, reply.usage.input_tokens)
        return reply


def _with_own_ids(message: Message, taken: Container[str]) -> Message:
    """A model's reply, in which each call has an id that no other in the log has.

    Some servers give no ids, and some count from 0 in every reply.
    """
    calls: dict[str, ToolUse] = {}
    for use in message.calls:
        id = use.id
        if id in taken or id in calls or id.startswith("nested-") or not CALL_ID.fullmatch(id):
            id = f"call_{secrets.token_hex(12)}"
        calls[id] = ToolUse(
            id, replace_surrogates(use.tool[:200]), replace_surrogates(use.arguments)
        )
    return Message("assistant", message.text, tuple(calls.values()))


def loop_message(text: str) -> Message:
    return Message("user", f"[{LOOP_SOURCE}] {text}", source=LOOP_SOURCE)


def _reason(part: Participant, given: str) -> str:
    """An extension can't pass for a failure or a question of the loop's."""
    return f"{part.name}_{given}" if given in UNFINISHED else printable(given, 64)
