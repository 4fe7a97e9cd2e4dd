"""A thread that lives only while it has work."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

# A round that is not over this long after it should have begun is late.
LATE_SECONDS = 0.05


class PollingThread:
    """Calls `work` again and again, `pause` seconds apart, for as long as `has_work` says so."""

    def __init__(
        self, name: str, pause: float, work: Callable[[], None], has_work: Callable[[], object]
    ) -> None:
        self._name, self._pause, self._work, self._has_work = name, pause, work, has_work
        self._lock = threading.Lock()
        self.is_running = False
        self._due = 0.0

    def is_late(self) -> bool:
        return self.is_running and time.monotonic() > self._due + LATE_SECONDS

    def wake(self) -> None:
        """Call this after adding work."""
        with self._lock:
            if not self.is_running:
                self._due = time.monotonic()
                try:
                    threading.Thread(target=self._run, name=self._name, daemon=True).start()
                except RuntimeError as fault:
                    raise OSError(f"it cannot be watched: {fault}") from None
                self.is_running = True

    def _run(self) -> None:
        while True:
            try:
                # We may be out of descriptors just now. The next round tries again.
                with suppress(OSError):
                    self._work()
            except Exception:
                # A bug. Ending here would lift every child's caps.
                logging.getLogger(__name__).exception("%s failed", self._name)
            self._due = time.monotonic() + self._pause
            time.sleep(self._pause)
            with self._lock:
                if not self._has_work():
                    self.is_running = False
                    return
