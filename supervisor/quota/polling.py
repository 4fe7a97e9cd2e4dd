"""A polling thread that runs only while it has work."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from supervisor.bugs import log_bug

# A round that is not over this long after it should have begun is late.
LATE_SECONDS = 0.05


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
