"""Follow a task that a child has begun for a tool call, until it has a result.

A *task* is a call that a server answers at once with an id, and is then asked about. It goes no
further than this module: the rest of the kernel sees one long call with one result, so that hooks,
masking and the audit log treat it like any other. A client that wants a task gets the gateway's.

A legacy child makes a task when it is asked to, sends its questions as requests, and gives the
result through `tasks/result`. A modern child decides for itself, and `tasks/get` has everything.
"""

from collections.abc import Awaitable, Callable

import trio
from msgspec import Raw, Struct

from supervisor.ipc import Deadline, Error, NoReply, members_of, parse, to_raw
from supervisor.kernel.client.permissions import MAX_QUESTION_VALUES, MAX_QUESTIONS
from supervisor.kernel.client.server_requests import PendingCall, RequestRouter
from supervisor.kernel.model.calls import Params, Reply, ResultSummary
from supervisor.kernel.model.protocol import RELATED_TASK_KEY
from supervisor.kernel.secrets.masking import Mask
from supervisor.text import has_more_values, printable

# The seconds between two polls: if the child suggests none, and the bounds on what it suggests.
DEFAULT_POLL, MIN_POLL, MAX_POLL = 1.0, 0.05, 30.0
# How long a child may take to acknowledge that its task is cancelled.
CANCEL_SECONDS = 1.0
MAX_ID_LENGTH = 1024
MAX_QUESTIONS_A_TASK = 1024
# A result with more is passed on as it is, since each member takes memory while it is apart.
MAX_RESULT_VALUES = 50_000


class _TaskQuestion(Struct):
    """One of a modern task's `inputRequests`."""

    method: str
    params: Raw = Raw(b"{}")


class _TaskState(Struct, rename="camel"):
    """A task as a child of either era describes it."""

    task_id: str
    status: str
    status_message: str | None = None
    poll_interval: float | None = None
    poll_interval_ms: float | None = None
    input_requests: Raw = Raw(b"{}")
    result: Raw = Raw()
    error: Error | None = None

    @property
    def poll_seconds(self) -> float:
        milliseconds = self.poll_interval_ms or self.poll_interval
        return min(max(milliseconds / 1000, MIN_POLL), MAX_POLL) if milliseconds else DEFAULT_POLL


class _CallReply(Struct, rename="camel"):
    """The members by which the reply to a call shows that it is a task, in each era."""

    result_type: str | None = None
    task: Raw = Raw()


class TaskFollower(Struct):
    """Follows the task of one pending call. `send` makes a request, and `meta` goes with each."""

    send: Callable[[str, object, Deadline], Awaitable[Reply]]
    router: RequestRouter
    mask: Mask
    pending: PendingCall
    is_modern: bool
    meta: Params
    answered: set[str] = set()

    async def outcome_of(self, reply: Raw) -> Reply:
        """The outcome of the task that `reply` announces, or `reply` itself if that is no task."""
        first = parse(reply, _CallReply)
        if isinstance(first, Error):
            return reply
        if not (first.result_type == "task" if self.is_modern else first.task):
            return reply
        state = parse(reply if self.is_modern else first.task, _TaskState)
        if isinstance(state, Error) or not 0 < len(state.task_id) <= MAX_ID_LENGTH:
            return _lost("it began a task, but did not describe it properly")
        self.pending.task_id = state.task_id
        outcome: Reply | None = None
        try:
            outcome = await self._follow(state)
        finally:
            if outcome is None or isinstance(outcome, NoReply):
                with trio.move_on_after(CANCEL_SECONDS, shield=True):
                    await self._request("tasks/cancel")
        if isinstance(outcome, NoReply):
            # The call has reached the child, whatever became of a poll, and must not be sent again.
            return NoReply(outcome.reason, reached=True, timed_out=outcome.timed_out)
        return _as_plain_result(outcome) if isinstance(outcome, Raw) else outcome

    async def _follow(self, state: _TaskState) -> Reply:
        self._report(state)
        while True:
            if state.status == "working":
                await trio.sleep_until(self._next_poll(state))
            if trio.current_time() >= self.pending.ceiling:
                self.pending.extend()
                return NoReply("its task did not end", reached=True, timed_out=True)
            reply = await self._request("tasks/get")
            if not isinstance(reply, Raw):
                return reply
            if isinstance(latest := parse(reply, _TaskState), Error):
                return _lost(f"it described its task wrongly: {latest.message}")
            self._report(state := latest)
            if state.status != "working" and (outcome := await self._act_on(state)):
                return outcome

    async def _act_on(self, state: _TaskState) -> Reply | None:
        """The outcome of a task that is not working, or None if it goes on after its questions."""
        if state.status == "cancelled":
            return _lost(f"it cancelled its task. {self._message(state)}")
        if not self.is_modern:
            return await self._request("tasks/result")
        if state.status != "input_required":
            outcome = state.result if state.status == "completed" else state.error
            return outcome or _lost(f"its task ended with no result. {self._message(state)}")
        if has_more_values(bytes(state.input_requests), MAX_QUESTION_VALUES):
            return _lost("its task's questions are too large")
        if isinstance(asked := parse(state.input_requests, dict[str, _TaskQuestion]), Error):
            return _lost(f"its task's questions are malformed: {asked.message}")
        # A child may be slow to take in an answer, and so repeat its question.
        new = {key: question for key, question in asked.items() if key not in self.answered}
        self.answered |= new.keys()
        if len(new) > MAX_QUESTIONS or len(self.answered) > MAX_QUESTIONS_A_TASK:
            return _lost("its task asked too many questions")
        if any(len(key) > MAX_ID_LENGTH for key in new):
            return _lost("its task asked a question with too long a key")
        if failure := await self._answer(new):
            return failure
        await trio.sleep_until(self._next_poll(state))
        return None

    async def _answer(self, questions: dict[str, _TaskQuestion]) -> Error | NoReply | None:
        """Put the questions to the client together, and send each answer on as it comes."""
        failure: Error | NoReply | None = None

        async def relay(key: str, question: _TaskQuestion) -> None:
            nonlocal failure
            answer = await self.router.answer_for(self.pending, question.method, question.params)
            reply: Reply
            if isinstance(answer, Error):
                reply = _lost(f"its task needs input, but {answer.message}")
            else:
                reply = await self._request("tasks/update", inputResponses={key: answer})
            if not isinstance(reply, Raw):
                failure = reply
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for key, question in questions.items():
                nursery.start_soon(relay, key, question)
        return failure

    async def _request(self, method: str, **more: object) -> Reply:
        """Each request has a timeout of its own, so a task lasts up to the call's ceiling."""
        params = {"taskId": self.pending.task_id, **more}
        if self.meta:
            params["_meta"] = self.meta
        self.pending.extend()
        return await self.send(method, params, self.pending.deadline)

    def _next_poll(self, state: _TaskState) -> float:
        return min(trio.current_time() + state.poll_seconds, self.pending.ceiling)

    def _report(self, state: _TaskState) -> None:
        if on_task := self.pending.call.on_task:
            on_task(self._message(state), state.poll_seconds)

    def _message(self, state: _TaskState) -> str:
        return printable(self.mask.text(state.status_message or ""))


def _lost(reason: str) -> NoReply:
    return NoReply(printable(reason).rstrip(". ") + ".", reached=True)


def _as_plain_result(result: Raw) -> Reply:
    """A task's result, without the child's id for the task, which means nothing to our client."""
    summary = parse(result, ResultSummary)
    # Interceptors pass over a result that asks questions, and a client would take it for the end.
    if isinstance(summary, Error) or summary.result_type not in (None, "complete"):
        return _lost("its task ended with something that is no tool result")
    if has_more_values(bytes(result), MAX_RESULT_VALUES):
        return result
    members = members_of(result)
    meta = members_of(members.get("_meta", b""))
    if meta.pop(RELATED_TASK_KEY, None) is None:
        return result
    del members["_meta"]
    return to_raw({**members, "_meta": meta} if meta else members)
