"""How much an installation may take, and its word to the user while it does."""

import time
from collections.abc import Callable

from attrs import define, field

from supervisor.bundle.limits import MIB
from supervisor.store.installed import InstallError

PROGRESS_SECONDS = 1.0


@define
class InstallBudget:
    max_bytes: int = 1024 * MIB
    seconds: float = 600
    max_files: int = 100_000
    tell: Callable[[str], None] = lambda _: None
    _began: float = field(init=False, factory=time.monotonic)
    _told: float = field(init=False, factory=time.monotonic)
    _reached: int = field(init=False, default=0)

    def restart(self) -> None:
        """The time that the user took to answer does not count."""
        self._began = self._told = time.monotonic()

    def spend(self, doing: str, size: int, files: int = 0) -> None:
        """`size` and `files` are this step's so far."""
        if size > self.max_bytes:
            raise InstallError(f"it is larger than {format_size(self.max_bytes)}. See --max-size")
        if files > self.max_files:
            raise InstallError(f"it has over {self.max_files:,} files. Name a part with --subdir")
        if (now := time.monotonic()) > self._began + self.seconds:
            raise InstallError(f"{doing.lower()} it took over {self.seconds:g} s. See --timeout")
        # Silent while nothing moves: git may be asking for a password.
        if now >= self._told + PROGRESS_SECONDS and size + files not in (0, self._reached):
            self._told, self._reached = now, size + files
            self.tell(f"{doing}: " + f"{files:,} files, " * bool(files) + format_size(size))


def format_size(size: int) -> str:
    return f"{size / MIB:,.1f} MiB" if size >= MIB else f"{-(-size // 1024)} KiB"
