"""The texts that one extension stores in one run, all in one file that only grows.

The file begins with `HEADER`. Each text follows a random key and its size, and its locator is
that key with its offset. So there is no index, and a torn write at the end harms nothing.
A run with no folder has a file with no name, which goes when plugsup does.
"""

import os
import struct
import tempfile
from contextlib import suppress
from typing import IO

import trio

from supervisor.durable import ensure_state_folder, name_digest
from supervisor.extproto.requests import BlobPage, BlobRange, Stored

HEADER = b"plugsup blobs 1\n"
MAX_PAGE = 1024 * 1024
_KEY_BYTES = 8
_LABEL = struct.Struct(f"<{_KEY_BYTES}sQ")


class BlobStore:
    def __init__(self, state: str, folder: str | None, owner: str, most: int) -> None:
        self._state = state
        self._path = folder and os.path.join(folder, f"blobs-{name_digest(owner)}")
        self._most = most
        self._file: IO[bytes] | None = None
        self._is_closed = False
        self._using = trio.Lock()

    async def save(self, text: str) -> Stored:
        """Raises OSError."""
        async with self._using:
            return await trio.to_thread.run_sync(self._save, text.encode())

    async def read(self, asked: BlobRange) -> BlobPage | None:
        async with self._using:
            return await trio.to_thread.run_sync(self._read, asked)

    async def close(self) -> None:
        async with self._using:
            self._is_closed = True
            if self._file:
                with suppress(OSError):
                    self._file.close()

    def _open(self) -> IO[bytes]:
        if self._is_closed:
            raise OSError("the run has ended")
        if not self._file:
            if self._path:
                file: IO[bytes] = open(self._path, "a+b", opener=_private)  # noqa: SIM115
            else:
                file = tempfile.TemporaryFile("a+b", dir=ensure_state_folder(self._state))  # noqa: SIM115
            if not HEADER.startswith(os.pread(file.fileno(), len(HEADER), 0)):
                file.close()
                raise OSError("its blobs were stored by a newer plugsup")
            file.write(HEADER[file.tell() :])
            self._file = file
        return self._file

    def _save(self, content: bytes) -> Stored:
        file, key = self._open(), os.urandom(_KEY_BYTES)
        if (offset := file.seek(0, os.SEEK_END)) + len(content) > self._most:
            raise OSError(f"a run may store {self._most} bytes (limits.blob_bytes)")
        file.writelines((_LABEL.pack(key, len(content)), content))
        file.flush()
        if self._path:
            os.fsync(file.fileno())
        return Stored(f"{key.hex()}{offset:x}", len(content))

    def _read(self, asked: BlobRange) -> BlobPage | None:
        fd = self._open().fileno()
        try:
            key = bytes.fromhex(asked.locator[: 2 * _KEY_BYTES])
            offset = int(asked.locator[2 * _KEY_BYTES :], 16)
            found, size = _LABEL.unpack(os.pread(fd, _LABEL.size, offset))
            start, limit = min(max(asked.offset, 0), size), min(max(asked.limit, 4), MAX_PAGE)
            # A character has up to four bytes, and all but its first are 0b10xxxxxx.
            before = min(start, 3)
            length = min(before + limit + 1, size - start + before)
            data = os.pread(fd, length, offset + _LABEL.size + start - before)
            first = _boundary(data, before)
            last = _boundary(data, min(first + limit, len(data)))
            start += first - before
            page = BlobPage(data[first:last].decode(), start, start + last - first, size)
        except (ValueError, OverflowError, OSError, struct.error):
            return None
        return page if found == key else None


def _boundary(data: bytes, position: int) -> int:
    while 0 < position < len(data) and data[position] & 0xC0 == 0x80:
        position -= 1
    return position


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
