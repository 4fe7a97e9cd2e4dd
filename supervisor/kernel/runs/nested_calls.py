"""The nested calls of one extension in one run. Those in the background outlast its process."""

import functools
import itertools
from collections.abc import Awaitable, Callable

import trio
from msgspec import Struct, field
from msgspec.structs import replace

from supervisor.extproto import requests as r
from supervisor.extproto.values import Json
from supervisor.ipc import INTERNAL_ERROR, Error
from supervisor.kernel.model.calls import Call, ToolResult
from supervisor.kernel.model.events import Notifier
from supervisor.kernel.runs.registry import CallHandler

MAX_RUNNING = 16
MAX_KEPT = 256
MAX_KEPT_BYTES = 64 * 1024 * 1024
MAX_WAIT = 3600
_TOO_MANY = Error(INTERNAL_ERROR, f"{MAX_RUNNING} nested calls are running")


class _BackgroundCall(Struct):
    errand: r.Errand
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class NestedCalls:
    def __init__(
        self, start_soon: Callable[[Callable[[], Awaitable[object]]], None], dispatch: CallHandler
    ) -> None:
        self._start_soon = start_soon
        self._dispatch = dispatch
        self._tickets = itertools.count(1)
        self._entries: dict[str, _BackgroundCall] = {}
        self._running = 0
        self._ended = Notifier()

    async def run(self, call: Call) -> r.Errand | Error:
        if self._running >= MAX_RUNNING:
            return _TOO_MANY
        self._running += 1
        try:
            return r.Errand("", "done", Json((await self._dispatch(call)).raw))
        finally:
            self._running -= 1

    def start(self, call: Call) -> r.Errand | Error:
        if self._running >= MAX_RUNNING:
            return _TOO_MANY
        self._running += 1
        entry = _BackgroundCall(r.Errand(f"t{next(self._tickets)}", "running"))
        self._entries[entry.errand.ticket] = entry
        self._start_soon(functools.partial(self._work, entry, replace(call, is_long_running=True)))
        return entry.errand

    async def wait(self, asked: r.Tickets) -> r.Errands:
        with trio.move_on_after(max(0, min(asked.seconds, MAX_WAIT))):
            while (found := self._find(asked)) and all(e.state == "running" for e in found):
                await self._ended.wait()
        return r.Errands(self._find(asked))

    async def cancel(self, asked: r.Tickets) -> r.Errands:
        entries = [self._entries[each] for each in {*asked.tickets} & self._entries.keys()]
        for entry in entries:
            entry.scope.cancel()
        while any(entry.errand.state == "running" for entry in entries):
            await self._ended.wait()
        return r.Errands(self._find(asked))

    async def close(self) -> None:
        await self.cancel(r.Tickets(tuple(self._entries)))

    def _find(self, asked: r.Tickets) -> tuple[r.Errand, ...]:
        return tuple(
            self._entries[each].errand if each in self._entries else r.Errand(each, "unknown")
            for each in dict.fromkeys(asked.tickets)
        )

    async def _work(self, entry: _BackgroundCall, call: Call) -> None:
        ticket, result = entry.errand.ticket, None
        try:
            with entry.scope:
                result = await self._dispatch(call)
        except Exception as fault:  # Nobody is there to catch it but the kernel's own nursery.
            result = ToolResult.failure(f"{call.tool} failed in the host: {fault}")
        finally:
            # A copy, which does not keep the whole line that it came in.
            done = r.Errand(ticket, "done", Json(result.raw.copy())) if result else None
            entry.errand = done or r.Errand(ticket, "cancelled")
            self._running -= 1
            self._entries[ticket] = self._entries.pop(ticket)
            self._forget_oldest()
            self._ended.notify()

    def _forget_oldest(self) -> None:
        ended = [each.errand for each in self._entries.values() if each.errand.state != "running"]
        size = 0
        for count, errand in enumerate(reversed(ended)):
            size += len(errand.result.raw) if errand.result else 0
            if count and (count >= MAX_KEPT or size > MAX_KEPT_BYTES):
                del self._entries[errand.ticket]
