"""The thread that counts children's files, on a tenth of a core for all of them together."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from supervisor.quota import files
from supervisor.quota.files import Counting, FileUsage
from supervisor.quota.polling import PollingThread

INTERVAL_SECONDS, ROUND_SECONDS, TURN_SECONDS = 0.09, 0.01, 0.002


class UsageCounter:
    """Repeats one count of files, and keeps its last result. Calls `listeners` when that changes.

    After a count it rests for REST_SECONDS, plus REST_FACTOR times as long as the count took.
    """

    REST_SECONDS, REST_FACTOR = 0.1, 20

    def __init__(self, count: Callable[[], Counting]) -> None:
        self.usage = FileUsage()
        self.listeners: set[Callable[[], None]] = set()
        self.cpu_seconds = 0.0
        self._count = count
        self._rests_until = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._rests_until

    def count_now(self) -> None:
        """Count to the end, in the caller's thread."""
        for _ in self.recount():
            pass

    def recount(self) -> Iterator[None]:
        """Count once, in small steps."""
        self.cpu_seconds = 0.0
        usage = yield from self._count()
        rest = self.REST_SECONDS + self.REST_FACTOR * self.cpu_seconds
        self._rests_until = time.monotonic() + rest
        if usage != self.usage:
            self.usage = usage
            for listener in list(self.listeners):
                listener()


class FolderCounter(UsageCounter):
    """Counts the files in `folders` against the cap named `key`.

    It walks them seldom, unless their filesystem has grown by enough to put them over the cap.
    """

    REST_SECONDS, REST_FACTOR = 1.0, 200

    def __init__(self, folders: Sequence[str], key: str, cap: int) -> None:
        super().__init__(self._walk)
        self.folders, self._key, self._cap = folders, key, cap
        self._used_before: dict[str, int] = {}

    def is_due(self) -> bool:
        now = self._measure_filesystems()
        growth = sum(max(0, now[folder] - self._used_before.get(folder, 0)) for folder in now)
        return super().is_due() or self.usage.disk + self.usage.temp + growth > self._cap

    def _walk(self) -> Counting:
        self._used_before = self._measure_filesystems()
        return files.count_folders(self.folders, self._key, self._cap)

    def _measure_filesystems(self) -> dict[str, int]:
        """The bytes in use on the filesystem of each folder."""
        used = {}
        for folder in self.folders:
            with suppress(OSError):
                used[folder] = files.used_bytes(folder, files.ENTRY_BYTES)
        return used


class DiskMonitor:
    """Runs the counts that were requested, for ROUND_SECONDS in each round.

    They take short turns, so that one plugin's million files do not hide another's growth.
    """

    def __init__(self) -> None:
        self._requested: set[UsageCounter] = set()
        self._turns: deque[tuple[UsageCounter, Iterator[None]]] = deque()
        self.thread = PollingThread(
            "disk monitor", INTERVAL_SECONDS, self._round, lambda: self._requested or self._turns
        )

    def request(self, *counters: UsageCounter) -> None:
        self._requested.update(counters)
        self.thread.wake()

    def _round(self) -> None:
        deadline = time.thread_time() + ROUND_SECONDS
        for counter in self._requested - {counter for counter, _ in self._turns}:
            if not counter.listeners or counter.is_due():
                self._requested.discard(counter)
                self._turns.append((counter, counter.recount()))
        while self._turns and (now := time.thread_time()) < deadline:
            counter, steps = self._turns.popleft()
            if not counter.listeners:
                continue
            try:
                for _ in steps:
                    if time.thread_time() > now + TURN_SECONDS:
                        counter.cpu_seconds += TURN_SECONDS
                        self._turns.append((counter, steps))
                        break
            except OSError:
                self._requested.add(counter)
