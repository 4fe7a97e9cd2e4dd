"""A file of JSON Lines in the state folder, which is rotated. Many processes may append to it."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from supervisor.durable import locked

# Another process may fill or rotate the file, so it is reopened this often.
REOPEN_SECONDS = 1.0


class RotatingFile:
    """Appends to `name`.jsonl, which is rotated over `files` files of `file_bytes` each."""

    def __init__(self, state: str, name: str, file_bytes: int, files: int) -> None:
        self.path = _newest_file(state, name)
        self._state, self._name = state, name
        self._file_bytes = file_bytes
        self._files = files
        self._fd = -1
        self._bytes_left = 0
        self._reopen_at = 0.0

    def append(self, line: bytes) -> None:
        """Write once, so that neither a kill nor another process tears the line. Raises OSError."""
        try:
            if len(line) > self._bytes_left or time.monotonic() > self._reopen_at:
                self._reopen(len(line))
            self._bytes_left -= len(line)
            if os.write(self._fd, line) < len(line):
                raise OSError("the disk is full")
        except OSError:
            self._bytes_left = 0
            raise

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._bytes_left = -1, 0

    def _reopen(self, needed: int) -> None:
        self.close()
        with locked(self._state, f"{self._name}.lock"):
            with suppress(FileNotFoundError):
                if os.path.getsize(self.path) + needed > self._file_bytes:
                    self._rotate()
            self._fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
            size = os.fstat(self._fd).st_size
            if size and os.pread(self._fd, 1, size - 1) != b"\n":
                os.write(self._fd, b"\n")  # A full disk cut the last record short.
        self._bytes_left = self._file_bytes - size
        self._reopen_at = time.monotonic() + REOPEN_SECONDS

    def _rotate(self) -> None:
        paths = _all_files(self._state, self._name)[: self._files]
        if len(paths) == self._files:
            os.unlink(paths.pop())
        for age, path in reversed(list(enumerate(paths, 1))):
            os.rename(path, f"{self.path}.{age}")


def read_records(state: str, name: str) -> Iterator[dict[str, Any]]:
    """Yield every record, of any version, the oldest first. A torn line is skipped."""
    for path in reversed(_all_files(state, name)):
        with suppress(FileNotFoundError), open(path, "rb") as file:
            for line in file:
                with suppress(ValueError):
                    if isinstance(record := json.loads(line), dict):
                        yield record


def _newest_file(state: str, name: str) -> str:
    return os.path.join(state, f"{name}.jsonl")


def _all_files(state: str, name: str) -> list[str]:
    """The paths of the current file and of the rotated ones, the newest first."""
    paths = [_newest_file(state, name)]
    while os.path.exists(older := f"{paths[0]}.{len(paths)}"):
        paths.append(older)
    return paths
