"""The kernel's events as a log: a bounded history, and readers that are never waited for."""

import heapq
import itertools
import os
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import NamedTuple

import trio

from supervisor.daemon.log_format import format_log_line
from supervisor.kernel import Event, Kernel
from supervisor.kernel.model.events import format_diagnostic

# For each plugin, so that a noisy one cannot push out the story of another.
HISTORY = 500
BACKLOG = 1000
FLUSH_SECONDS = 1

# The kinds that are logged, each with its syslog priority.
PRIORITIES = {"ejected": 3, "diagnostic": 4, "refused": 4, "exited": 4, "backoff": 5, "notice": 5}
PRIORITIES |= {"running": 6, "idle": 6, "output": 6}


class DaemonLogEntry(NamedTuple):
    number: int
    time: float
    kind: str
    plugin: str
    name: str
    message: str

    @property
    def text(self) -> str:
        return format_log_line(self.kind, self.plugin, self.name, self.message)


class LogFollower:
    """One that falls behind misses the oldest entries, and is told how many."""

    def __init__(self, plugin: str | None) -> None:
        self._plugin = plugin
        self._unread: deque[DaemonLogEntry] = deque(maxlen=BACKLOG)
        self._missed = 0
        self._stirred = trio.Event()
        self._is_closed = False

    def offer(self, entry: DaemonLogEntry) -> None:
        if self._plugin in (None, entry.plugin):
            self._missed += len(self._unread) == BACKLOG
            self._unread.append(entry)
            self._stirred.set()

    def close(self) -> None:
        self._is_closed = True
        self._stirred.set()

    async def take(self) -> list[DaemonLogEntry]:
        """The next entries, or none when the log has ended."""
        while not (self._unread or self._is_closed):
            self._stirred = trio.Event()
            await self._stirred.wait()
        entries = list(self._unread)
        if self._missed:
            note = f"{self._missed} lines were skipped: they were not read in time"
            entries.insert(0, DaemonLogEntry(0, entries[0].time, "notice", "", "", note))
        self._unread.clear()
        self._missed = 0
        return entries


class LogBuffer:
    def __init__(self, kept: int) -> None:
        self._history: dict[str, deque[DaemonLogEntry]] = defaultdict(lambda: deque(maxlen=kept))
        self._readers: set[LogFollower] = set()
        self._numbers = itertools.count(1)

    def __contains__(self, plugin: str) -> bool:
        return plugin in self._history

    def keep(self, event: Event) -> DaemonLogEntry:
        facts = event.kind, event.plugin, event.name, event.message
        entry = DaemonLogEntry(next(self._numbers), time.time(), *facts)
        self._history[event.plugin].append(entry)
        return entry

    def add(self, event: Event) -> None:
        entry = self.keep(event)
        for reader in self._readers:
            reader.offer(entry)

    def history(self, plugin: str | None, last: int) -> list[DaemonLogEntry]:
        chosen = [kept for name, kept in self._history.items() if plugin in (None, name)]
        return list(deque(heapq.merge(*chosen), last))

    @contextmanager
    def follow(self, plugin: str | None = None) -> Iterator[LogFollower]:
        self._readers.add(reader := LogFollower(plugin))
        try:
            yield reader
        finally:
            self._readers.discard(reader)


@asynccontextmanager
async def open_log(
    kernel: Kernel, kinds: Collection[str] = PRIORITIES, kept: int = HISTORY
) -> AsyncIterator[LogBuffer]:
    """Log to stderr. Run the kernel inside this, so that its last words are written too."""
    logbook = LogBuffer(kept)

    async def collect() -> None:
        async for event in events:
            if event.kind in kinds:
                logbook.add(event)
        stderr.close()

    async def write() -> None:
        while entries := await stderr.take():
            # In a thread, because a stderr that nobody reads must not stall the kernel.
            await trio.to_thread.run_sync(_write, entries, abandon_on_cancel=True)
        nursery.cancel_scope.cancel()

    with kernel.watch() as events, logbook.follow() as stderr:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(collect)
            nursery.start_soon(write)
            yield logbook
            nursery.cancel_scope.relative_deadline = FLUSH_SECONDS


def write_diagnostics(kernel: Kernel) -> list[Event]:
    """Write out what was found while the plugins were loaded."""
    found = kernel.diagnostics().items()
    events = [
        Event("diagnostic", name, "", format_diagnostic(d)) for name, each in found for d in each
    ]
    _write([DaemonLogEntry(0, 0, each.kind, each.plugin, "", each.message) for each in events])
    return events


def _write(entries: list[DaemonLogEntry]) -> None:
    with suppress(OSError):
        stderr = os.fstat(2)
        # The variable is inherited by processes whose stderr goes elsewhere.
        is_journal = os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
        for entry in entries:
            prefix = f"<{PRIORITIES[entry.kind]}>" if is_journal else "plugsup: "
            os.write(2, f"{prefix}{entry.text}\n".encode())
