"""Nested calls: the tool calls that an extension makes with the `tools/*` services."""

import itertools
from collections.abc import Callable

import trio
from msgspec import Struct, field
from msgspec.structs import replace

from supervisor.bugs import log_bug
from supervisor.extproto.requests import Errand, Errands, Tickets
from supervisor.extproto.values import Json
from supervisor.ipc import INTERNAL_ERROR, Error
from supervisor.kernel.model.calls import Call, CallHandler, ToolResult
from supervisor.kernel.model.events import Notifier

MAX_RUNNING = 16
MAX_KEPT = 256
MAX_KEPT_BYTES = 64 * 1024 * 1024
MAX_WAIT_SECONDS = 3600
_TOO_MANY = Error(INTERNAL_ERROR, f"{MAX_RUNNING} nested calls are running")


class _BackgroundCall(Struct):
    """A call that was started with `tools/start`. `status` is what the extension is told of it."""

    status: Errand
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)

    @property
    def is_running(self) -> bool:
        return self.status.state == "running"


class NestedCalls:
    """The nested calls of one extension in one run.

    A call in the background is known by its ticket, and outlasts the process that started it. Its
    result is kept until newer ones pass MAX_KEPT or MAX_KEPT_BYTES.
    """

    def __init__(self, start_soon: Callable[..., None], dispatch: CallHandler) -> None:
        self._start_soon = start_soon
        self._dispatch = dispatch
        self._ticket_numbers = itertools.count(1)
        self._by_ticket: dict[str, _BackgroundCall] = {}
        self._running = 0
        self._call_ended = Notifier()

    async def run(self, call: Call) -> Errand | Error:
        """Make a call, and wait for its result."""
        if self._running >= MAX_RUNNING:
            return _TOO_MANY
        self._running += 1
        try:
            return Errand(ticket="", state="done", result=Json((await self._dispatch(call)).raw))
        finally:
            self._running -= 1

    def start(self, call: Call) -> Errand | Error:
        """Start a call in the background, and return its ticket."""
        if self._running >= MAX_RUNNING:
            return _TOO_MANY
        self._running += 1
        ticket, call = f"t{next(self._ticket_numbers)}", replace(call, is_long_running=True)
        background = self._by_ticket[ticket] = _BackgroundCall(Errand(ticket, "running"))
        self._start_soon(self._run_in_background, background, call)
        return background.status

    async def wait(self, request: Tickets) -> Errands:
        """Wait until one of the calls is not running, for `request.seconds` at most."""
        with trio.move_on_after(max(0, min(request.seconds, MAX_WAIT_SECONDS))):
            while {status.state for status in self._statuses(request)} == {"running"}:
                await self._call_ended.wait()
        return Errands(self._statuses(request))

    async def cancel(self, request: Tickets) -> Errands:
        """Cancel the calls, and wait until they have ended."""
        calls = [self._by_ticket[ticket] for ticket in {*request.tickets} & self._by_ticket.keys()]
        for background in calls:
            background.scope.cancel()
        while any(background.is_running for background in calls):
            await self._call_ended.wait()
        return Errands(self._statuses(request))

    async def close(self) -> None:
        await self.cancel(Tickets(tuple(self._by_ticket)))

    def _statuses(self, request: Tickets) -> tuple[Errand, ...]:
        known = self._by_ticket
        return tuple(
            known[ticket].status if ticket in known else Errand(ticket, "unknown")
            for ticket in dict.fromkeys(request.tickets)
        )

    async def _run_in_background(self, background: _BackgroundCall, call: Call) -> None:
        ticket, result = background.status.ticket, None
        try:
            with background.scope:
                result = await self._dispatch(call)
        except Exception as error:  # Nobody is there to catch it but the kernel's own nursery.
            log_bug("a nested call in the background", error)
            result = ToolResult.failure(f"{call.tool} failed in the host: {error}")
        finally:
            # Without a copy, the result would keep alive the whole line that it came in.
            done = Errand(ticket, "done", Json(result.raw.copy())) if result else None
            background.status = done or Errand(ticket, "cancelled")
            self._running -= 1
            self._by_ticket[ticket] = self._by_ticket.pop(ticket)  # Ordered by their ends.
            self._forget_oldest()
            self._call_ended.notify()

    def _forget_oldest(self) -> None:
        """Drop the results that are past the limits. The latest is kept, whatever its size."""
        ended = [call.status for call in self._by_ticket.values() if not call.is_running]
        size = 0
        for newer_count, status in enumerate(reversed(ended)):
            size += len(status.result.raw) if status.result else 0
            if newer_count and (newer_count >= MAX_KEPT or size > MAX_KEPT_BYTES):
                del self._by_ticket[status.ticket]
