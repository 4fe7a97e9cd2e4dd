"""All that belongs to one token: its share of the limits, its run and its open requests."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import trio
from msgspec import Raw

from supervisor.gateway import ClientChannel, GatewaySession
from supervisor.gateway.http.outbox import Outbox
from supervisor.ipc import INTERNAL_ERROR, BufferBudget, Error, NoReply, Request
from supervisor.ipc.backpressure import OVER_BUDGET
from supervisor.kernel import Caller, Kernel
from supervisor.store.tokens import Token


class _NullChannel:
    """The standing channel of stateless clients, who hear only what they listen for."""

    def notify(self, method: str, params: object, *, droppable: bool = False) -> None:
        pass

    async def request(self, method: str, params: object) -> Raw | Error | NoReply:
        return NoReply("a stateless client takes no requests", reached=False)


class Principal:
    """Without tokens, everyone is one bearer."""

    def __init__(self, kernel: Kernel, token: Token | None) -> None:
        self.kernel = kernel
        self._token = token
        limits = kernel.limits
        share = max(limits.buffered_bytes // 4, 2 * limits.message_bytes)
        self.budget = BufferBudget(share, of=kernel.budget)
        self.caller = self.new_caller()
        self.stateless = GatewaySession(kernel, self.caller, _NullChannel())
        self._in_flight = 0
        self._scopes: set[trio.CancelScope] = set()
        self._is_dismissed = False

    def new_caller(self) -> Caller:
        if self._token is None:
            return Caller("http", uuid.uuid4().hex, None)
        return Caller(f"http:{self._token.name}", uuid.uuid4().hex, self._token.workspace)

    def new_outbox(self) -> Outbox:
        return Outbox(self.budget, self.kernel.limits.backlog_bytes)

    @contextmanager
    def while_welcome(self) -> Iterator[None]:
        """Cancel the block when the token is withdrawn."""
        with trio.CancelScope() as scope:
            self._scopes.add(scope)
            if self._is_dismissed:
                scope.cancel()
            try:
                yield
            finally:
                self._scopes.discard(scope)

    def dismiss(self) -> None:
        self._is_dismissed = True
        for scope in self._scopes:
            scope.cancel()

    async def answer(
        self, session: GatewaySession, request: Request, channel: ClientChannel
    ) -> object:
        most, weight = self.kernel.limits.calls_in_flight, request.weight
        if self._in_flight >= most:
            return Error(INTERNAL_ERROR, f"{most} requests are in flight (limits.calls_in_flight)")
        if not self.budget.allows(weight):
            return Error(INTERNAL_ERROR, OVER_BUDGET)
        self._in_flight += 1
        self.budget.charge(weight)
        try:
            return await session.answer(request, channel)
        except Exception as bug:  # It costs the client one request, not the session.
            self.kernel.log_notice(f"{request.method[:100]} failed: {bug!r}")
            return Error(INTERNAL_ERROR, "plugsup failed on this request; see its log")
        finally:
            self._in_flight -= 1
            self.budget.charge(-weight)
