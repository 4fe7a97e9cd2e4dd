"""The tasks that serve a peer's incoming requests."""

from collections.abc import Awaitable, Callable

import trio

from supervisor.ipc import messages
from supervisor.ipc.backpressure import OVER_BUDGET
from supervisor.ipc.messages import Error, Id, Request, encode_reply
from supervisor.ipc.wire import Wire

MAX_IDLE_WORKERS = 32


class RequestWorkers:
    """A pool of tasks, each serving one request at a time, which can be cancelled by its id.

    A worker that has replied stays idle and takes a later request, because starting a task and its
    cancel scope would be a fifth of the cost of a call. A worker is known by its cancel scope, so
    cancelling a request also ends its worker.
    """

    def __init__(
        self, answer: Callable[[Request], Awaitable[object]], wire: Wire, max_in_flight: int
    ) -> None:
        self._answer = answer
        self._send, self._budget = wire.send, wire.budget
        self._max_in_flight = max_in_flight
        self._busy: dict[Id, trio.CancelScope] = {}
        self._idle: dict[trio.lowlevel.Task, trio.CancelScope] = {}
        self._next_request: dict[trio.CancelScope, Request] = {}
        self._is_finishing = False

    def submit(self, request: Request, nursery: trio.Nursery) -> None:
        """Give the request to an idle or a new worker, or refuse it at once."""
        weight = request.weight
        if refusal := self._refusal(request.id, weight):
            self._send(encode_reply(request.id, refusal))
            return
        if self._idle:
            task, scope = self._idle.popitem()
            trio.lowlevel.reschedule(task)
        else:
            scope = trio.CancelScope()
            nursery.start_soon(self._work, scope, name="request")
        self._next_request[scope] = request
        self._busy[request.id] = scope
        self._budget.charge(weight)

    def cancel(self, id: Id) -> None:
        if scope := self._busy.pop(id, None):
            scope.cancel()

    def finish(self) -> None:
        """End the idle workers now, and the busy ones when they have replied."""
        self._is_finishing = True
        for scope in list(self._idle.values()):
            scope.cancel()

    def _refusal(self, id: Id, weight: int) -> Error | None:
        if id in self._busy:
            return Error(messages.INVALID_REQUEST, "a request with this id is in flight")
        if len(self._busy) >= self._max_in_flight:
            reason = f"{self._max_in_flight} requests are in flight (limits.calls_in_flight)"
            return Error(messages.INTERNAL_ERROR, reason)
        if not self._budget.allows(weight):
            return Error(messages.INTERNAL_ERROR, OVER_BUDGET)
        return None

    async def _work(self, scope: trio.CancelScope) -> None:
        task = trio.lowlevel.current_task()

        def abort_idling(_: object) -> trio.lowlevel.Abort:
            del self._idle[task]
            return trio.lowlevel.Abort.SUCCEEDED

        with scope:
            while True:
                await self._serve(self._next_request.pop(scope), scope)
                if len(self._idle) >= MAX_IDLE_WORKERS or self._is_finishing or scope.cancel_called:
                    return
                self._idle[task] = scope
                await trio.lowlevel.wait_task_rescheduled(abort_idling)

    async def _serve(self, request: Request, scope: trio.CancelScope) -> None:
        try:
            if not scope.cancel_called:
                outcome = await self._answer(request)
            if not scope.cancel_called:
                self._send(encode_reply(request.id, outcome))
        finally:
            self._budget.charge(-request.weight)
            if not scope.cancel_called:
                del self._busy[request.id]
