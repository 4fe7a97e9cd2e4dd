"""Keep the slow counts up to date, within a tenth of a core for all children together."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from supervisor.quota import files
from supervisor.quota.files import Counting, FileUsage
from supervisor.quota.polling import PollingThread

PAUSE, WORK, TURN = 0.09, 0.01, 0.002


class UsageCounter:
    """The last result of a count. Its `readers` are called when that changes."""

    # After a count it rests for this many seconds, and this many times as long as it worked.
    REST, THRIFT = 0.1, 20

    def __init__(self, count: Callable[[], Counting]) -> None:
        self.usage = FileUsage()
        self.readers: set[Callable[[], None]] = set()
        self.worked = 0.0
        self._count = count
        self._rests_until = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._rests_until

    def settle(self) -> None:
        """Count at once, in the caller's thread."""
        for _ in self.recount():
            pass

    def recount(self) -> Iterator[None]:
        self.worked = 0.0
        usage = yield from self._count()
        self._rests_until = time.monotonic() + self.REST + self.THRIFT * self.worked
        if usage != self.usage:
            self.usage = usage
            for reader in list(self.readers):
                reader()


class FolderCounter(UsageCounter):
    """Walks seldom, unless the filesystem has grown by enough to put the folders over the cap."""

    REST, THRIFT = 1.0, 200

    def __init__(self, folders: Sequence[str], key: str, cap: int) -> None:
        super().__init__(self._walk)
        self._folders, self._key, self._cap = folders, key, cap
        self._filled: dict[str, int] = {}

    def is_due(self) -> bool:
        growth = sum(max(0, now - self._filled.get(at, 0)) for at, now in self._gauge().items())
        return super().is_due() or self.usage.disk + self.usage.temp + growth > self._cap

    def _walk(self) -> Counting:
        self._filled = self._gauge()
        return files.count_folders(self._folders, self._key, self._cap)

    def _gauge(self) -> dict[str, int]:
        filled = {}
        for folder in self._folders:
            with suppress(OSError):
                filled[folder] = files.filled(folder, files.ENTRY_BYTES)
        return filled


class DiskMonitor:
    """Counts take short turns, so that one plugin's million files don't hide another's growth."""

    def __init__(self) -> None:
        self._wanted: set[UsageCounter] = set()
        self._turns: deque[tuple[UsageCounter, Iterator[None]]] = deque()
        self.beat = PollingThread("survey", PAUSE, self._work, lambda: self._wanted or self._turns)

    def request(self, *tallies: UsageCounter) -> None:
        self._wanted.update(tallies)
        self.beat.wake()

    def _work(self) -> None:
        deadline = time.thread_time() + WORK
        for tally in self._wanted - {tally for tally, _ in self._turns}:
            if not tally.readers or tally.is_due():
                self._wanted.discard(tally)
                self._turns.append((tally, tally.recount()))
        while self._turns and (now := time.thread_time()) < deadline:
            tally, steps = self._turns.popleft()
            try:
                for _ in steps if tally.readers else ():
                    if time.thread_time() > now + TURN:
                        tally.worked += TURN
                        self._turns.append((tally, steps))
                        break
            except OSError:
                self._wanted.add(tally)
