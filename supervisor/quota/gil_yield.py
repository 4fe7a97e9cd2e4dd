"""Keep a busy event loop from starving the monitors, or a flood would lift every soft cap.

A thread that waits for the GIL only demands it after 5 ms in which it was never released. A loop
that releases it for each short system call, and takes it straight back, can keep it for good.
"""

import time

import trio

from supervisor.quota.polling import PollingThread

IDLE_INTERVAL, BUSY_INTERVAL = 0.5, 0.05
YIELD_SECONDS, RUN_SECONDS = 0.001, 0.004
# The loop is busy if it uses more than this share of a core.
BUSY_SHARE = 0.25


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
