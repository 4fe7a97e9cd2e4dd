"""Logs on disk: `runs/ID/log.jsonl` in the state folder, with its children's in folders below."""

import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Protocol

import trio
from attrs import frozen

from supervisor.agent import records
from supervisor.agent.utf8 import replace_surrogates
from supervisor.agent.values import INTERRUPTED, RunError
from supervisor.durable import ensure_state_folder, sync_folder
from supervisor.text import printable

LOG = "log.jsonl"
_ID = re.compile(r"[0-9a-f]{12}(/[a-z0-9-]+)*")


class Journal(Protocol):
    """One log, held against other writers. Its methods raise OSError."""

    @property
    def folder(self) -> str | None:
        """Where the run's blobs may be kept."""

    def read(self) -> Iterable[bytes]: ...

    def write(self, line: bytes) -> None: ...

    async def sync(self) -> None:
        """Return when what was written would survive a power cut."""


class JournalStore(Protocol):
    """The session seam. A log that does not exist reads as empty, and is made if `create`."""

    def open(self, id: str, create: bool) -> AbstractContextManager[Journal]: ...


class MemoryJournal:
    folder = None

    def __init__(self, lines: Iterable[bytes] = ()) -> None:
        self.lines = list(lines)

    def read(self) -> Iterable[bytes]:
        return self.lines

    def write(self, line: bytes) -> None:
        self.lines.append(line)

    async def sync(self) -> None:
        await trio.lowlevel.checkpoint()


@frozen
class StoredRun:
    """`time` is that of its last record. `stop_reason` may also be "running"."""

    id: str
    time: float
    workspace: str
    task: str
    stop_reason: str


class DiskJournalStore:
    def __init__(self, state: str) -> None:
        self._state = state
        self._runs = Path(state, "runs")

    @contextmanager
    def open(self, id: str, create: bool) -> Iterator[Journal]:
        path = self._runs / id / LOG
        if not (_ID.fullmatch(id) and (create or path.exists())):
            yield MemoryJournal()
            return
        ensure_state_folder(self._state, "runs")
        path.parent.mkdir(0o700, exist_ok=True)
        with open(path, "a+b", 0, opener=lambda at, flags: os.open(at, flags, 0o600)) as file:
            if not _take(file, fcntl.LOCK_EX):
                raise RunError(f"run {id} is under way elsewhere. Wait until it ends")
            yield _FileJournal(file, path)

    def latest_id(self, workspace: str) -> str:
        """The id of the last run there, by whichever link it was reached, if any."""
        here = replace_surrogates(os.path.realpath(workspace))
        return next((run.id for run in self.list() if os.path.realpath(run.workspace) == here), "")

    def list(self) -> list[StoredRun]:
        """The latest first."""
        found = []
        for path in self._runs.glob(f"*/{LOG}"):
            with suppress(OSError, ValueError):
                found.append(_glance(path))
        return sorted(found, key=lambda run: -run.time)


class _FileJournal:
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self.folder = str(path.parent)
        self._file, self._path = file, path
        self._fault: OSError | None = None
        self._unsynced = [path.parent, path.parent.parent]

    def read(self) -> Iterator[bytes]:
        intact = 0
        with self._path.open("rb") as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    intact += len(line)
                    yield line[:-1]
                else:  # Torn by a kill. Nothing was done on its word, and no line can follow it.
                    self._file.truncate(intact)

    def write(self, line: bytes) -> None:
        with self._guard():
            rest = memoryview(line + b"\n")
            while rest:
                rest = rest[self._file.write(rest) :]

    async def sync(self) -> None:
        with self._guard():
            await trio.to_thread.run_sync(self._sync)

    def _sync(self) -> None:
        os.fdatasync(self._file.fileno())
        for folder in self._unsynced:
            sync_folder(folder)
        self._unsynced = []

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """After one fault nothing more is written, so that the log has no gap."""
        if self._file.closed:
            raise OSError("the run has ended")
        if not self._fault:
            try:
                yield
                return
            except OSError as fault:
                why = f"{self._path} cannot be written: {fault.strerror}. Mend that, and resume"
                self._fault = OSError(why)
        raise self._fault


def _take(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _glance(path: Path) -> StoredRun:
    """Only its first and last lines are read."""
    with path.open("rb") as file:
        header, status = records.decode(file.readline()), os.fstat(file.fileno())
        if not isinstance(header, records.Header):
            raise ValueError("no header")
        reason = INTERRUPTED if _take(file, fcntl.LOCK_SH) else "running"
        _take(file, fcntl.LOCK_UN)
        file.seek(max(0, status.st_size - 4096))
        with suppress(ValueError):
            last = records.decode(file.read().splitlines()[-1])
            if isinstance(last, records.End) and reason != "running":
                reason = printable(last.stop_reason)
    return StoredRun(path.parent.name, status.st_mtime, header.workspace, header.task, reason)
