"""Report one child's refusals, holding back for a moment those that its next step may change.

A refused look-up has no port. If it got a stand-in, the connection to that gives a better grant.
A closed loopback port may be the child's own: a client tries ::1 before 127.0.0.1, or polls a
server that it has just started.
"""

from collections.abc import Callable
from typing import NoReturn

import trio

from supervisor.egress.allowlist import Denial

HOLD_SECONDS = 1.0
MAX_HELD = 64


class DenialReporter:
    """Passes denials to `on_denial`, at once or after HOLD_SECONDS."""

    def __init__(self, on_denial: Callable[[Denial], None]) -> None:
        self._on_denial = on_denial
        # Each with the time at which it is due, the oldest first.
        self._held: dict[Denial, float] = {}
        self._has_more = trio.Event()

    def report(self, denial: Denial) -> None:
        """Report it now, in place of a held look-up of the same name."""
        self._withdraw(lambda held: held.host == denial.host and held.port is None)
        self._on_denial(denial)

    def hold(self, denial: Denial) -> None:
        self._held.setdefault(denial, trio.current_time() + HOLD_SECONDS)
        self._has_more.set()
        if len(self._held) > MAX_HELD:
            self._report_oldest()

    def withdraw_loopback(self, port: int) -> None:
        """Forget that this loopback port was closed, since the child has reached it after all."""
        self._withdraw(lambda held: held.port == port)

    def report_held(self) -> None:
        while self._held:
            self._report_oldest()

    async def report_when_due(self) -> NoReturn:
        while True:
            if not self._held:
                self._has_more = trio.Event()
                await self._has_more.wait()
            elif (due := min(self._held.values())) > trio.current_time():
                await trio.sleep_until(due)
            else:
                self._report_oldest()

    def _report_oldest(self) -> None:
        oldest = next(iter(self._held))
        del self._held[oldest]
        self._on_denial(oldest)

    def _withdraw(self, matches: Callable[[Denial], bool]) -> None:
        self._held = {denial: due for denial, due in self._held.items() if not matches(denial)}
