"""The audit log: JSON Lines in the state folder, shared by every plugsup of this user."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from supervisor.durable import locked

FORMAT = 1
NAME = "audit.jsonl"
# Another process may fill or rotate the file, so it is looked at anew this often.
LOOK_SECONDS = 1.0


class AuditLog:
    """Each record is one appending write, so that neither a kill nor another writer tears it."""

    def __init__(self, state: str, file_bytes: int, files: int) -> None:
        self.on_error: Callable[[str], None] = lambda _: None
        self.observers: list[Callable[[dict[str, object]], None]] = []
        self._state = state
        self._path = os.path.join(state, NAME)
        self._file_bytes = file_bytes
        self._files = files
        self._fd = -1
        self._room = 0
        self._look_at = 0.0
        self._is_failing = False

    def __call__(self, event: str, plugin: str, **facts: object) -> None:
        now = datetime.now(UTC)
        record = {"version": FORMAT, "time": now, "event": event, "plugin": plugin, **facts}
        for tap in self.observers:
            tap(record)
        line = _line(record)
        try:
            if len(line) > self._room or time.monotonic() > self._look_at:
                self._reopen(len(line))
            self._room -= len(line)
            if os.write(self._fd, line) < len(line):
                raise OSError("the disk is full")
        except OSError as fault:
            self._room = 0
            if not self._is_failing:
                self.on_error(f"the audit log {self._path} is losing records: {fault}")
            self._is_failing = True
        else:
            self._is_failing = False

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._room = -1, 0

    def _reopen(self, needed: int) -> None:
        self.close()
        with locked(self._state, "audit.lock"):
            with suppress(FileNotFoundError):
                if os.path.getsize(self._path) + needed > self._file_bytes:
                    self._rotate()
            self._fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
            size = os.fstat(self._fd).st_size
            if size and os.pread(self._fd, 1, size - 1) != b"\n":
                os.write(self._fd, b"\n")  # A full disk cut the last record short.
        self._room, self._look_at = self._file_bytes - size, time.monotonic() + LOOK_SECONDS

    def _rotate(self) -> None:
        paths = _paths(self._state)[: self._files]
        if len(paths) == self._files:
            os.unlink(paths.pop())
        for age, path in reversed(list(enumerate(paths, 1))):
            os.rename(path, f"{self._path}.{age}")


def _line(record: dict[str, object]) -> bytes:
    """ASCII only, so that no plugin's text can act on a terminal that shows the file."""
    try:
        line = msgspec.json.encode(record)  # It saves a tenth of a call, but cannot escape.
    except UnicodeEncodeError:
        line = b"\xff"
    if not line.isascii():
        line = json.dumps(record, separators=(",", ":"), default=_timestamp).encode()
    return line + b"\n"


def _timestamp(moment: datetime) -> str:
    return moment.isoformat().replace("+00:00", "Z")


def read_audit(state: str) -> Iterator[dict[str, Any]]:
    """Every whole record, the oldest first."""
    for path in reversed(_paths(state)):
        with suppress(FileNotFoundError), open(path, "rb") as file:
            for line in file:
                with suppress(ValueError):
                    if isinstance(record := json.loads(line), dict):
                        yield record


def _paths(state: str) -> list[str]:
    """The newest first."""
    paths = [os.path.join(state, NAME)]
    while os.path.exists(older := f"{paths[0]}.{len(paths)}"):
        paths.append(older)
    return paths
