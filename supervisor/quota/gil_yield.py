"""Keep a busy event loop from starving our threads, or flooding it would lift every soft cap.

A thread that waits for the GIL only demands it after 5 ms in which it was never released. A loop
that releases it for each short system call, and takes it straight back, can keep it for good.
"""

import time

import trio

from supervisor.quota.polling import PollingThread

IDLE_CHECK, BUSY_CHECK = 0.5, 0.05
# While a thread is late and the loop is busy, the loop stands still for GIVE after each KEEP.
GIVE, KEEP = 0.001, 0.004
BUSY = 0.25


class GilYield:
    def __init__(self, *beats: PollingThread) -> None:
        self._beats = beats
        self._is_running = False

    def extend(self) -> None:
        """On the event loop. It lasts for as long as any of the threads."""
        if not self._is_running:
            self._is_running = True
            trio.lowlevel.spawn_system_task(self._give_way)

    async def _give_way(self) -> None:
        pause = IDLE_CHECK
        try:
            while any(beat.is_running for beat in self._beats):
                began, worked = time.monotonic(), time.thread_time()
                await trio.sleep(pause)
                is_busy = time.thread_time() - worked > BUSY * (time.monotonic() - began)
                is_late = any(beat.is_late() for beat in self._beats)
                if is_busy and is_late:
                    time.sleep(GIVE)
                pause = KEEP if is_busy and is_late else BUSY_CHECK if is_busy else IDLE_CHECK
        finally:
            self._is_running = False
