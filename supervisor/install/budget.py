"""Limit the size and time of an install, and report its progress."""

import time
from collections.abc import Callable

from supervisor.settings import GIB, MIB
from supervisor.store.installed import InstallError

MAX_FILES = 100_000
PROGRESS_SECONDS = 1.0


class InstallBudget:
    """The limits on each step of an install, such as fetching or copying."""

    def __init__(
        self,
        max_bytes: int = GIB,
        timeout: float = 600,
        on_progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.max_bytes, self.timeout, self.on_progress = max_bytes, timeout, on_progress
        self._reported_amount = 0
        self.restart_clock()

    def restart_clock(self) -> None:
        """Begin a step, so that the time that the user took to answer does not count."""
        self._started_at = self._reported_at = time.monotonic()

    def check(self, step: str, size: int, files: int = 0) -> None:
        """Raise InstallError if the step's totals so far are over a limit, or else report them.

        `step` is a word for the user, such as "Copying". Nothing is reported while the totals stand
        still, because git may be asking for a password.
        """
        if size > self.max_bytes:
            raise InstallError(f"it is larger than {format_size(self.max_bytes)}. See --max-size")
        if files > MAX_FILES:
            raise InstallError(f"it has over {MAX_FILES:,} files. Name a part with --subdir")
        if (now := time.monotonic()) > self._started_at + self.timeout:
            raise InstallError(f"{step.lower()} it took over {self.timeout:g} s. See --timeout")
        has_advanced = size + files not in (0, self._reported_amount)
        if has_advanced and now >= self._reported_at + PROGRESS_SECONDS:
            self._reported_at, self._reported_amount = now, size + files
            count = f"{files:,} files, " if files else ""
            self.on_progress(f"{step}: {count}{format_size(size)}")


def format_size(size: int) -> str:
    return f"{size / MIB:,.1f} MiB" if size >= MIB else f"{(size + 1023) // 1024} KiB"
