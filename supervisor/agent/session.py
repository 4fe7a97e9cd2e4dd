"""What a log's records add up to. A live run and a resume build it by the same steps."""

from typing import Any, Literal

import msgspec
from attrs import define, evolve

from supervisor.agent import records as r
from supervisor.agent.journal import Journal, JournalStore
from supervisor.agent.utf8 import replace_surrogates
from supervisor.agent.values import UNFINISHED, ParkedQuestion, RunError
from supervisor.extproto.values import Message, ToolUse
from supervisor.kernel import Call
from supervisor.text import printable


@define
class OpenCall:
    """A call of the model's whose result is not in the history yet."""

    use: ToolUse
    invocation: str
    outcome: Literal["unsent", "sent", "ok", "error", "cancelled", "unknown"] = "unsent"
    # Whether a child with a log has its work, and whether it has had any other effect.
    has_forked: bool = False
    has_acted: bool = False
    # What the person has answered its child, until that is given it.
    relayed: str | None = None
    answer: r.Answered | None = None

    @property
    def can_be_taken_up(self) -> bool:
        return self.has_forked and not self.has_acted


class _Stamp(msgspec.Struct):
    version: int


class AgentSession:
    """`id` is empty if the log is not durable. Raises RunError if the log can't be read."""

    def __init__(self, id: str, journal: Journal) -> None:
        self.id, self.journal = id, journal
        self.messages: list[Message] = []
        self.has_header = False
        self.runs = 0
        self.begin = r.Begin(0, "")
        self.goal = ""
        self.system = r.System("")
        self.tools: tuple[dict[str, Any], ...] = ()
        self.summary: r.Summary | None = None
        self.states: dict[str, Any] = {}
        self.parked = r.Parked(None)
        # By the model's ids, in its order.
        self.open: dict[str, OpenCall] = {}
        self.call_ids: set[str] = set()
        # The tools, by invocation, of the calls that have started and not ended.
        self.in_flight: dict[str, str] = {}
        # How the last message was judged; empty if it has not been.
        self.verdict = ""
        # For a child: the stop reason and answer of each task, or None until it has them.
        self.rounds: dict[int, tuple[str, str] | None] = {}
        self._contexts: list[Message] = []
        self._held: list[Message] = []
        for number, line in enumerate(journal.read(), 1):
            self._replay(number, line)

    @property
    def question(self) -> ParkedQuestion | None:
        return self.parked.question

    @property
    def asking_child(self) -> str:
        """The invocation whose child has asked, and has not been given an answer yet."""
        unheard = (call.invocation for call in self.open.values() if call.relayed)
        return self.parked.child if self.question else next(unheard, "")

    @property
    def turn(self) -> int:
        return self.messages[-1].turn if self.messages else 0

    @property
    def answer(self) -> str:
        """The model's last words, unless anything has been said since."""
        last = self.messages[-1] if self.messages else Message("user")
        return last.text if last.role == "assistant" and not last.calls else ""

    def view(self) -> tuple[Message, ...]:
        if self.summary:
            return (self.summary.message, *self.messages[self.summary.upto :])
        return tuple(self.messages)

    def invocation_of(self, call: Call) -> str:
        return f"{self.runs}-{call.id}" if call.chain else self.open[call.id].invocation

    def write(self, record: r.Record) -> None:
        self.journal.write(r.encode(record))
        self._apply(record)

    def say(self, message: Message, round: int | None = None) -> None:
        turn = self.turn + (message.role == "assistant")
        self.write(r.Said(evolve(message, text=replace_surrogates(message.text), turn=turn), round))

    def _replay(self, number: int, line: bytes) -> None:
        try:
            if number == 1 and (v := msgspec.json.decode(line, type=_Stamp).version) != r.VERSION:
                raise RunError(f"run {self.id} has log format {v}. Use the plugsup that wrote it")
            self._apply(r.decode(line))
        except (ValueError, KeyError, RecursionError) as fault:
            what = f"line {number} of the log of run {self.id} is damaged"
            raise RunError(f"{what} ({printable(str(fault), 200)}). Start a new run") from None

    def _apply(self, record: r.Record) -> None:
        match record:
            case r.Header():
                self.has_header = True
            case r.Begin():
                # The goal that a run began with does not undo its revisions.
                self.goal = self.goal if record.goal == self.begin.goal else record.goal
                self.begin, self.runs = record, self.runs + 1
            case r.System():
                self.system = record
            case r.Tools():
                self.tools = record.tools
            case r.Said():
                self._hear(record)
            case r.Summary():
                self.summary = record
            case r.Start() | r.Done() | r.Forked() | r.Acted() | r.Relayed():
                self._follow(record)
            case r.Answered():
                self.open[record.message.call_id].answer = record
                self._settle()
            case r.Parked():
                self.parked = record
            case r.Revised():
                self.goal = record.goal
            case r.Saved():
                self.states[record.owner] = record.state
            case r.End() if record.stop_reason not in UNFINISHED:
                self.verdict = record.stop_reason
                for round in (each for each, known in self.rounds.items() if not known):
                    self.rounds[round] = record.stop_reason, self.answer

    def _hear(self, said: r.Said) -> None:
        message, self.verdict = said.message, ""
        if said.round is not None:
            self.rounds[said.round] = None
        if message.role == "user" and not message.source:
            self.parked = r.Parked(None)
        # Nothing may come between a call and its result.
        (self._held if self.open else self.messages).append(message)
        for use in message.calls:
            self.call_ids.add(use.id)
            self.open[use.id] = OpenCall(use, str(len(self.call_ids)))

    def _follow(self, record: r.Start | r.Done | r.Forked | r.Acted | r.Relayed) -> None:
        calls = (each for each in self.open.values() if each.invocation == record.invocation)
        call = next(calls, None) or OpenCall(ToolUse("", ""), "nested")
        if isinstance(record, r.Start):
            self.in_flight[record.invocation], call.outcome = record.tool, "sent"
        elif isinstance(record, r.Done):
            del self.in_flight[record.invocation]
            call.outcome = record.outcome
        elif isinstance(record, r.Forked):
            call.has_forked = True
        elif isinstance(record, r.Acted):
            call.has_acted = True
        else:
            call.relayed = record.answer
            if self.parked.child == record.invocation:
                self.parked = r.Parked(None)

    def _settle(self) -> None:
        for id, call in list(self.open.items()):
            if not call.answer:
                return
            self.messages.append(call.answer.message)
            self._contexts += call.answer.contexts
            if call.relayed:  # Its child was not taken up, so the model is told instead.
                self._held.append(Message("user", call.relayed, turn=self.turn))
            del self.open[id]
        self.messages += [*self._contexts, *self._held]
        self._contexts, self._held = [], []


def last_model_name(store: JournalStore, id: str) -> str:
    """The name of the model that a run was last begun with, if any. Raises RunError."""
    with store.open(id, False) as journal:
        return AgentSession(id, journal).begin.model
