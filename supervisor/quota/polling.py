"""The monitors' polling threads, and a task that keeps a busy event loop from starving them.

A thread that waits for the GIL only demands it after 5 ms in which it was never released. A loop
that releases it for each short system call, and takes it straight back, can keep it for good. So
without `GilYield`, a flood of messages would lift every soft cap.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import trio

from supervisor.bugs import log_bug

# A round that is not over this long after it should have begun is late.
LATE_SECONDS = 0.05
IDLE_INTERVAL, BUSY_INTERVAL = 0.5, 0.05
YIELD_SECONDS, RUN_SECONDS = 0.001, 0.004
# The loop is busy if it uses more than this share of a core.
BUSY_SHARE = 0.25


class PollingThread:
    """Calls `work` again and again, `interval` seconds apart, for as long as `has_work` is true."""

    def __init__(
        self, name: str, interval: float, work: Callable[[], None], has_work: Callable[[], object]
    ) -> None:
        self._name, self._interval, self._work, self._has_work = name, interval, work, has_work
        self._lock = threading.Lock()
        self.is_running = False
        self._due = 0.0

    def is_late(self) -> bool:
        return self.is_running and time.monotonic() > self._due + LATE_SECONDS

    def wake(self) -> None:
        """Start the thread if it is not running. Call this after adding work."""
        with self._lock:
            if not self.is_running:
                self._due = time.monotonic()
                try:
                    threading.Thread(target=self._run, name=self._name, daemon=True).start()
                except RuntimeError as error:
                    raise OSError(f"the {self._name} cannot be started: {error}") from None
                self.is_running = True

    def _run(self) -> None:
        while True:
            try:
                # We may be out of descriptors just now. The next round tries again.
                with suppress(OSError):
                    self._work()
            except Exception as error:
                # Carry on: if this thread ended, every child's soft caps would be lifted.
                log_bug(f"the {self._name}", error)
            self._due = time.monotonic() + self._interval
            time.sleep(self._interval)
            with self._lock:
                if not self._has_work():
                    self.is_running = False
                    return


class GilYield:
    """A task that makes the event loop give up the GIL when one of `threads` is late.

    For as long as the loop is busy and a thread late, it sleeps YIELD_SECONDS in each RUN_SECONDS.
    """

    def __init__(self, *threads: PollingThread) -> None:
        self._threads = threads
        self._is_running = False

    def start(self) -> None:
        """Start the task, from the event loop. It ends when all the threads have."""
        if not self._is_running:
            self._is_running = True
            trio.lowlevel.spawn_system_task(self._yield_while_late)

    async def _yield_while_late(self) -> None:
        interval = IDLE_INTERVAL
        try:
            while any(thread.is_running for thread in self._threads):
                began, cpu_before = time.monotonic(), time.thread_time()
                await trio.sleep(interval)
                is_busy = time.thread_time() - cpu_before > BUSY_SHARE * (time.monotonic() - began)
                interval = BUSY_INTERVAL if is_busy else IDLE_INTERVAL
                if is_busy and any(thread.is_late() for thread in self._threads):
                    time.sleep(YIELD_SECONDS)
                    interval = RUN_SECONDS
        finally:
            self._is_running = False
