"""The tasks that serve incoming requests, each of which can be cancelled by its id."""

from collections.abc import Awaitable, Callable

import trio

from supervisor.ipc.backpressure import OVER_BUDGET, BufferBudget
from supervisor.ipc.messages import INTERNAL_ERROR, INVALID_REQUEST, Error, Id, Request

MAX_SPARES = 32


class RequestWorkers:
    """A task that has replied stays as a spare, and takes a later request.

    Starting a task and its cancel scope would otherwise be a fifth of the cost of a call.
    """

    def __init__(
        self,
        answer: Callable[[Request], Awaitable[object]],
        reply: Callable[[Id, object], None],
        in_flight: int,
        budget: BufferBudget,
    ) -> None:
        self._answer = answer
        self._reply = reply
        self._in_flight = in_flight
        self._budget = budget
        self._scopes: dict[Id, trio.CancelScope] = {}
        self._spares: dict[trio.lowlevel.Task, trio.CancelScope] = {}
        self._handed: dict[trio.CancelScope, Request] = {}
        self._finishing = False

    def admit(self, request: Request, nursery: trio.Nursery) -> None:
        if refusal := self._refusal(request):
            self._reply(request.id, refusal)
            return
        if self._spares:
            task, scope = self._spares.popitem()
            trio.lowlevel.reschedule(task)
        else:
            scope = trio.CancelScope()
            nursery.start_soon(self._work, scope, name="request")
        self._handed[scope] = request
        self._scopes[request.id] = scope
        self._budget.charge(request.weight)

    def cancel(self, id: Id) -> None:
        if scope := self._scopes.pop(id, None):
            scope.cancel()

    def finish(self) -> None:
        """No more requests will come, so no task need wait for one."""
        self._finishing = True
        for scope in list(self._spares.values()):
            scope.cancel()

    def _refusal(self, request: Request) -> Error | None:
        if request.id in self._scopes:
            return Error(INVALID_REQUEST, "a request with this id is in flight")
        if len(self._scopes) >= self._in_flight:
            reason = f"{self._in_flight} requests are in flight (limits.calls_in_flight)"
            return Error(INTERNAL_ERROR, reason)
        if not self._budget.allows(request.weight):
            return Error(INTERNAL_ERROR, OVER_BUDGET)
        return None

    async def _work(self, scope: trio.CancelScope) -> None:
        task = trio.lowlevel.current_task()

        def dismiss(_: object) -> trio.lowlevel.Abort:
            del self._spares[task]
            return trio.lowlevel.Abort.SUCCEEDED

        with scope:
            while True:
                await self._serve(self._handed.pop(scope), scope)
                if len(self._spares) >= MAX_SPARES or self._finishing or scope.cancel_called:
                    return
                self._spares[task] = scope
                await trio.lowlevel.wait_task_rescheduled(dismiss)

    async def _serve(self, request: Request, scope: trio.CancelScope) -> None:
        try:
            if not scope.cancel_called:
                outcome = await self._answer(request)
            if not scope.cancel_called:
                self._reply(request.id, outcome)
        finally:
            self._budget.charge(-request.weight)
            if not scope.cancel_called:
                del self._scopes[request.id]
