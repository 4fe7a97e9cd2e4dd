"""One session's tasks: tool calls that go on after their request has been answered with an id.

A task is an ordinary call, run in the background, so policy, hooks, masking and the audit log apply
as ever. The kernel follows the child's own task, if there is one, and the client never has its id.
A task is one session's alone, and ends with it. Its table, and so its limits, may be shared.

A legacy client asks for a task, and takes its questions and its result from `tasks/result`. A
modern client is given one when the child makes one, and finds everything in `tasks/get`.
"""

import os
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import TypeAlias

import trio
from msgspec import Raw
from msgspec.structs import replace

from supervisor.gateway import eras
from supervisor.gateway.clients import ClientChannel
from supervisor.gateway.parking import BUG_ERROR, ModernClient
from supervisor.ipc import INTERNAL_ERROR, INVALID_PARAMS, Error, NoReply, members_of, parse, to_raw
from supervisor.kernel import Call, Kernel
from supervisor.kernel.model.calls import Question, ResultSummary
from supervisor.kernel.model.events import Notifier
from supervisor.kernel.model.protocol import MISSING_CAPABILITY, RELATED_TASK_KEY, TASKS_EXTENSION
from supervisor.settings import Limits
from supervisor.text import has_more_values

LEGACY_CAPABILITY: object = {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}
NEEDS_EXTENSION = Error(
    MISSING_CAPABILITY,
    f"Tasks need the client's capability {TASKS_EXTENSION}",
    to_raw({"requiredCapabilities": {"extensions": {TASKS_EXTENSION: {}}}}),
)
MAX_RUNNING, MAX_ENDED = 64, 256
# How long a task is kept after its end.
KEEP_SECONDS = 3600
# How long after its end a daemon that is to give way waits for its result to be collected.
COLLECT_SECONDS = 60
# Polls of the child and of the client add up, and the client's cost the child nothing.
MAX_POLL_SECONDS = 1.0

_Route: TypeAlias = Callable[[Call], Awaitable[object]]
_UNKNOWN = Error(INVALID_PARAMS, "No such task: it has expired, or is another connection's")
_TOO_MANY = Error(INTERNAL_ERROR, "Too many tasks, or too large ones, are running. Let one end")
_CANCELLED = Error(INVALID_PARAMS, "The task was cancelled")


class _Task:
    """A call in the background. `outcome` is None until it ends, and cancelling `work` ends it.

    `client` has the questions of a modern client's task. A legacy client's task is itself the
    channel to that client: a request waits until `tasks/result` lends it one of `channels`.

    `size` is that of its request, and then that of its outcome. Cancelling `kept` forgets it.
    """

    def __init__(self, standing: ClientChannel, client: ModernClient | None, size: int) -> None:
        self.id = os.urandom(16).hex()
        self.client, self.size = client, size
        self.kept = trio.CancelScope()
        self.work = client.work if client else trio.CancelScope()
        self.outcome: Raw | Error | None = None
        self.is_collected = False
        self.channels: list[ClientChannel] = []
        self.changed = Notifier()
        self._standing = standing
        self._message, self._poll_seconds = "", MAX_POLL_SECONDS
        self._has_failed = False
        self._open_requests = 0
        self._created = self._updated = datetime.now(UTC)

    @property
    def status(self) -> str:
        if self.outcome is None:
            is_asking = self.client.unanswered if self.client else self._open_requests
            return "input_required" if is_asking else "working"
        if self.outcome == _CANCELLED:
            return "cancelled"
        return "failed" if self._has_failed else "completed"

    def describe(self) -> dict[str, object]:
        """The task as the client's era has it. It has no time to live until it has ended."""
        unit, ttl = "Ms" if self.client else "", None
        if self.outcome is not None:
            ttl = round(1000 * ((self._updated - self._created).total_seconds() + KEEP_SECONDS))
        described: dict[str, object] = {
            "taskId": self.id,
            "status": self.status,
            "createdAt": self._created,
            "lastUpdatedAt": self._updated,
            f"ttl{unit}": ttl,
            f"pollInterval{unit}": round(1000 * self._poll_seconds),
        }
        return {**described, "statusMessage": self._message} if self._message else described

    def update(self, message: str, poll_seconds: float) -> None:
        """Take in what the child says of its own task."""
        self._poll_seconds = min(poll_seconds, MAX_POLL_SECONDS)
        if message != self._message and self.outcome is None:
            self._message = message
            self._announce()

    def end(self, outcome: object) -> None:
        if self.outcome is not None:
            return
        # Without a copy, it would keep alive the whole message that it came in.
        encoded = to_raw(outcome)
        self.outcome, self.size, self._message = encoded, len(encoded), ""
        if isinstance(outcome, Error):
            self.outcome = replace(outcome, data=outcome.data.copy())
            self._has_failed, self._message = True, outcome.message[:2000]
        elif not self.client and _is_error(encoded):
            self._has_failed, self._message = True, "The tool reported an error."
        if self.client:
            self.client.progress_token = None  # It is a part of the request.
        self.work.cancel()
        self._announce()

    def note_collected(self) -> None:
        self.is_collected = self.outcome is not None
        self.changed.notify()

    def notify(self, method: str, params: object, *, droppable: bool = False) -> None:
        channel = self.channels[-1] if self.channels else self._standing
        channel.notify(method, self.tagged(to_raw(params)), droppable=droppable)

    async def request(self, method: str, params: object) -> Raw | Error | NoReply:
        self._open_requests += 1
        self._announce()
        try:
            while not self.channels:
                await self.changed.wait()
            return await self.channels[-1].request(method, self.tagged(to_raw(params)))
        finally:
            self._open_requests -= 1
            if self.outcome is None:
                self._announce()

    def tagged(self, message: Raw) -> Raw:
        """A legacy message's parameters or result, with the mark that it belongs to this task."""
        if has_more_values(bytes(message), eras.MAX_RESHAPED_VALUES):
            return message
        members = members_of(message)
        meta = {**members_of(members.get("_meta", b"")), RELATED_TASK_KEY: {"taskId": self.id}}
        return to_raw({**members, "_meta": meta})

    def questions(self) -> dict[str, Question]:
        """A modern task's open questions, under keys that are never used twice."""
        rounds = self.client.unanswered if self.client else []
        return {
            f"{asked.number}-{key}": question
            for asked in rounds
            for key, question in asked.questions.items()
            if key not in asked.answers
        }

    def _announce(self) -> None:
        self._updated = datetime.now(UTC)
        self.changed.notify()
        if not self.client:
            self._standing.notify("notifications/tasks/status", self.describe(), droppable=True)


class TaskTable:
    """The tasks of one connection, or of all sessions of one HTTP token, and the room for them."""

    def __init__(self, limits: Limits) -> None:
        self.tasks: list[_Task] = []
        self._max_running = min(MAX_RUNNING, limits.calls_in_flight)
        self._max_bytes = 2 * limits.message_bytes

    def has_room_for(self, size: int) -> bool:
        sizes = [task.size for task in self.tasks if task.outcome is None]
        return len(sizes) < self._max_running and sum(sizes) + size <= self._max_bytes

    def forget_oldest(self) -> None:
        """Forget the ended tasks for which there is no room, the collected first."""
        ended = [task for task in reversed(self.tasks) if task.outcome is not None]
        room = self._max_bytes
        for count, task in enumerate(sorted(ended, key=lambda task: task.is_collected)):
            room -= task.size
            if count >= MAX_ENDED or room < 0:
                task.kept.cancel()


class SessionTasks:
    """Starts one session's tasks, keeps them, and answers the client's requests about them."""

    def __init__(
        self, kernel: Kernel, nursery: trio.Nursery, standing: ClientChannel, table: TaskTable
    ) -> None:
        self._kernel, self._table = kernel, table
        self._nursery = nursery
        self._standing = standing
        self._tasks: dict[str, _Task] = {}

    def begin_legacy(
        self, call_over: Callable[[ClientChannel], Call], route: _Route, size: int
    ) -> object:
        """Start a call as a task. `call_over` makes the call, given the way to its client."""
        if not (task := self._create(None, size)):
            return _TOO_MANY
        call = replace(call_over(task), on_task=task.update)
        self._nursery.start_soon(self._run_legacy, task, route, call)
        return {"task": task.describe()}

    async def run_modern(
        self, client: ModernClient, route: _Route, call: Call, size: int
    ) -> object:
        """Make a call, which turns into a task if its child makes one and there is room."""
        task: _Task | None = None

        def on_task(message: str, poll_seconds: float) -> None:
            nonlocal task
            if task := task or self._create(client, size):
                task.update(message, poll_seconds)
                client.answer_with_task({**task.describe(), "resultType": "task"})

        outcome: object = BUG_ERROR
        try:
            outcome = await route(replace(call, on_task=on_task))
        finally:
            if task:
                task.end(outcome)
        return task.outcome if task else outcome

    def list_legacy(self) -> object:
        """Serve `tasks/list`. Modern clients may share a session, so their tasks are not listed."""
        return {"tasks": [task.describe() for task in self._tasks.values() if not task.client]}

    async def answer_legacy(self, method: str, id: str, channel: ClientChannel | None) -> object:
        """Serve `tasks/get`, `tasks/cancel` or `tasks/result`."""
        if not (task := self._tasks.get(id)) or task.client:
            return _UNKNOWN
        if method == "tasks/result":
            return await self._result(task, channel or self._standing)
        if method == "tasks/cancel":
            if task.outcome is not None:
                return Error(INVALID_PARAMS, f"The task has already ended: it is {task.status}")
            task.end(_CANCELLED)
        return task.describe()

    def answer_modern(self, method: str, id: str, answers: Raw) -> object:
        """Serve `tasks/get`, `tasks/update` or `tasks/cancel`."""
        if not (task := self._tasks.get(id)) or not task.client:
            return _UNKNOWN
        if method == "tasks/get":
            task.note_collected()
            details: dict[str, dict[str, object]] = {
                "input_required": {"inputRequests": task.questions()},
                "completed": {"result": task.outcome},
                "failed": {"error": task.outcome},
            }
            return eras.modern_result({**task.describe(), **details.get(task.status, {})})
        if method == "tasks/cancel":
            task.end(_CANCELLED)
        given = members_of(answers)
        for asked in list(task.client.unanswered):
            names = {key: f"{asked.number}-{key}" for key in asked.questions}
            own = {key: given[name] for key, name in names.items() if name in given}
            task.client.take_answers(asked, own)
        return eras.modern_result({})

    async def _result(self, task: _Task, channel: ClientChannel) -> object:
        task.channels.append(channel)
        task.changed.notify()
        try:
            while task.outcome is None:
                await task.changed.wait()
        finally:
            task.channels.remove(channel)
        task.note_collected()
        return task.outcome if isinstance(task.outcome, Error) else task.tagged(task.outcome)

    async def _run_legacy(self, task: _Task, route: _Route, call: Call) -> None:
        with task.work:
            try:
                task.end(await route(call))
            except Exception as bug:  # It costs the client one task, not its session.
                self._kernel.report_bug("a client's task", bug)
                task.end(BUG_ERROR)

    def _create(self, client: ModernClient | None, size: int) -> _Task | None:
        if not self._table.has_room_for(size):
            return None
        task = _Task(self._standing, client, size)
        self._tasks[task.id] = task
        self._table.tasks.append(task)
        self._nursery.start_soon(self._keep, task)
        return task

    async def _keep(self, task: _Task) -> None:
        """Keep a task until it expires, its room is needed or the session ends."""
        tasks, awaited = self._table.tasks, self._kernel.awaited_tasks
        awaited.add(task.id)
        try:
            while task.outcome is None:
                await task.changed.wait()
            tasks.remove(task)
            tasks.append(task)  # The ended tasks are in the order of their ends.
            self._table.forget_oldest()
            with task.kept, trio.move_on_after(KEEP_SECONDS):
                with trio.move_on_after(COLLECT_SECONDS):
                    while not (task.is_collected or task.status == "cancelled"):
                        await task.changed.wait()
                awaited.discard(task.id)
                await trio.sleep_forever()
        finally:
            awaited.discard(task.id)
            tasks.remove(task)
            del self._tasks[task.id]


def _is_error(result: Raw) -> bool:
    summary = parse(result, ResultSummary)
    return isinstance(summary, Error) or bool(summary.is_error)
