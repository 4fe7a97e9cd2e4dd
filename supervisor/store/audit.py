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
FILE_NAME = "audit.jsonl"
# Another process may fill or rotate the file, so it is reopened this often.
REOPEN_SECONDS = 1.0


class AuditLog:
    """Appends records to the audit log, which is rotated over `files` files of `file_bytes` each.

    Each record is a single appending write, so that neither a kill nor another process tears it.
    A failed write never raises: `on_error` is called, once until a write succeeds again.
    Each of `observers` sees every record before it is written.
    """

    def __init__(self, state: str, file_bytes: int, files: int) -> None:
        self.on_error: Callable[[str], None] = lambda _: None
        self.observers: list[Callable[[dict[str, object]], None]] = []
        self._state = state
        self._path = os.path.join(state, FILE_NAME)
        self._file_bytes = file_bytes
        self._files = files
        self._fd = -1
        self._bytes_left = 0
        self._reopen_at = 0.0
        self._is_failing = False

    def __call__(self, event: str, plugin: str, **facts: object) -> None:
        now = datetime.now(UTC)
        record = {"version": FORMAT, "time": now, "event": event, "plugin": plugin, **facts}
        for observer in self.observers:
            observer(record)
        line = _encode_line(record)
        try:
            if len(line) > self._bytes_left or time.monotonic() > self._reopen_at:
                self._reopen(len(line))
            self._bytes_left -= len(line)
            if os.write(self._fd, line) < len(line):
                raise OSError("the disk is full")
        except OSError as error:
            self._bytes_left = 0
            if not self._is_failing:
                self.on_error(f"the audit log {self._path} is losing records: {error}")
            self._is_failing = True
        else:
            self._is_failing = False

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._bytes_left = -1, 0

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
        self._bytes_left = self._file_bytes - size
        self._reopen_at = time.monotonic() + REOPEN_SECONDS

    def _rotate(self) -> None:
        paths = _log_files(self._state)[: self._files]
        if len(paths) == self._files:
            os.unlink(paths.pop())
        for age, path in reversed(list(enumerate(paths, 1))):
            os.rename(path, f"{self._path}.{age}")


def _encode_line(record: dict[str, object]) -> bytes:
    """Encode as ASCII, so that no plugin's text can act on a terminal that shows the file.

    msgspec is tried first, which saves a tenth of a call's time, but it cannot escape non-ASCII.
    """
    try:
        if (line := msgspec.json.encode(record)).isascii():
            return line + b"\n"
    except UnicodeEncodeError:
        pass
    return json.dumps(record, separators=(",", ":"), default=_timestamp).encode() + b"\n"


def _timestamp(moment: datetime) -> str:
    return moment.isoformat().replace("+00:00", "Z")


def read_audit(state: str) -> Iterator[dict[str, Any]]:
    """Yield every record, of any version, the oldest first. A torn line is skipped."""
    for path in reversed(_log_files(state)):
        with suppress(FileNotFoundError), open(path, "rb") as file:
            for line in file:
                with suppress(ValueError):
                    if isinstance(record := json.loads(line), dict):
                        yield record


def _log_files(state: str) -> list[str]:
    """The paths of the current file and of the rotated ones, the newest first."""
    paths = [os.path.join(state, FILE_NAME)]
    while os.path.exists(older := f"{paths[0]}.{len(paths)}"):
        paths.append(older)
    return paths
