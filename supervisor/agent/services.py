"""What an extension may ask of the loop: the log, the model, a child, a question, a new goal."""

from collections import Counter
from collections.abc import Sequence

from supervisor.agent import records
from supervisor.agent.child_runs import ChildRuns
from supervisor.agent.models.estimate import BYTES_PER_TOKEN, estimate_tokens
from supervisor.agent.models.interface import ModelError
from supervisor.agent.state import RunState
from supervisor.agent.values import ParkedQuestion, RunError
from supervisor.extproto import requests as r
from supervisor.extproto.messages import Nothing
from supervisor.extproto.values import Message
from supervisor.ipc import INTERNAL_ERROR, INVALID_PARAMS, INVALID_REQUEST, Error
from supervisor.kernel import Call

MAX_PAGE_BYTES = 1024 * 1024
MAX_TEXT_BYTES = 64 * 1024
MAX_ASIDE_TOKENS = 16_384
# What a plugin has written to the log: in one request, and requests for each turn and call so far.
MAX_REQUEST_BYTES = 1024 * 1024
REQUESTS_A_STEP = 16


class LoopServices:
    def __init__(self, state: RunState, children: ChildRuns) -> None:
        self._state, self._children = state, children
        self._requests: Counter[str] = Counter()
        # The call that has parked the run.
        self.asker: str | None = None

    async def serve(self, asked: object, plugin: str, call: Call | None) -> object:
        """The answer, or an `Error`."""
        session = self._state.session
        try:
            match asked:
                case r.LogRange():
                    return _page(session.messages, asked)
                case _ if why := self._excess(asked, plugin):
                    return Error(INVALID_REQUEST, why)
                case r.Prompt() | r.Fork() if await self._is_spent():
                    return Error(INVALID_REQUEST, "the run's budget is exhausted")
                case r.Prompt():
                    most = min(max(asked.max_tokens, 1), MAX_ASIDE_TOKENS)
                    aside = records.Aside(plugin, asked.system, asked.messages, most)
                    return r.Completion(*await self._state.ask_aside(aside))
                case r.Fork() if call:
                    return await self._children.serve(asked, call)
                case r.Parking() if call:
                    return self._park(asked, call)
                case r.Revision() if not asked.goal.strip():
                    return Error(INVALID_PARAMS, "the goal is blank")
                case r.Revision() if asked.goal != session.goal:
                    session.write(records.Revised(asked.goal, asked.reason, plugin))
                    self._state.note(f"the goal is now: {asked.goal}", plugin)
        except (ModelError, RunError) as fault:
            return Error(INTERNAL_ERROR, str(fault))
        return Nothing()

    async def _is_spent(self) -> bool:
        """A child may finish beyond the budget of a run above it, but begins no further work."""
        state: RunState | None = self._state
        while state and not await state.is_exhausted():
            state = state.parent
        return state is not None

    def _excess(self, asked: object, plugin: str) -> str:
        """Why a request is too much for the log, if it is."""
        most = MAX_REQUEST_BYTES if isinstance(asked, r.Prompt | r.Fork) else MAX_TEXT_BYTES
        if len(records.encode(asked)) > most:
            return f"it is over {most} bytes"
        if self._requests[plugin] >= REQUESTS_A_STEP * (1 + self._state.turns + self._state.calls):
            return f"it has asked too often: over {REQUESTS_A_STEP} times for each turn and call"
        self._requests[plugin] += 1
        return ""

    def _park(self, asked: r.Parking, call: Call) -> Nothing | Error:
        if not asked.question.strip():
            return Error(INVALID_PARAMS, "the question is blank")
        if self._state.session.question:
            return Error(INVALID_REQUEST, "another question is waiting. Ask after its answer")
        question = ParkedQuestion(asked.question, asked.options, asked.multi)
        self._state.session.write(records.Parked(question))
        self.asker = call.id
        return Nothing()


def _page(messages: Sequence[Message], asked: r.LogRange) -> r.LogPage:
    total = len(messages)
    start = max(total + asked.offset, 0) if asked.offset < 0 else min(asked.offset, total)
    page: list[Message] = []
    size = 0
    for message in messages[start : start + max(asked.limit, 0)]:
        size += estimate_tokens(message) * BYTES_PER_TOKEN + sum(
            len(each.data) for each in message.images
        )
        if page and size > MAX_PAGE_BYTES:
            break
        page.append(message)
    return r.LogPage(tuple(page), start, total)
