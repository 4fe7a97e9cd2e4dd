"""A thread that lives only while it has work."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress


class Beat:
    """Calls `work` again and again, `pause` seconds apart, for as long as `has_work` says so."""

    def __init__(
        self, name: str, pause: float, work: Callable[[], None], has_work: Callable[[], object]
    ) -> None:
        self._name, self._pause, self._work, self._has_work = name, pause, work, has_work
        self._lock = threading.Lock()
        self._is_running = False

    def wake(self) -> None:
        """Call this after adding work."""
        with self._lock:
            if not self._is_running:
                try:
                    threading.Thread(target=self._run, name=self._name, daemon=True).start()
                except RuntimeError as fault:
                    raise OSError(f"it cannot be watched: {fault}") from None
                self._is_running = True

    def _run(self) -> None:
        while True:
            try:
                # We may be out of descriptors just now. The next round tries again.
                with suppress(OSError):
                    self._work()
            except Exception:
                # A bug. Ending here would lift every child's caps.
                logging.getLogger(__name__).exception("%s failed", self._name)
            time.sleep(self._pause)
            with self._lock:
                if not self._has_work():
                    self._is_running = False
                    return
