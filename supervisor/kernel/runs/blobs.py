"""Blobs: the texts that one extension stores in one run, all in one file that only grows.

The file begins with `HEADER`. Each text follows a random key and its size, and its locator is
that key with its offset. So there is no index, and a torn write at the end harms nothing.
A run with no folder has a file with no name, which goes when plugsup does.
"""

import os
import struct
import tempfile
from contextlib import suppress
from functools import partial
from typing import IO

import trio

from supervisor.durable import ensure_state_folder, name_digest
from supervisor.extproto.requests import BlobPage, BlobRange, Stored

HEADER = b"plugsup blobs 1\n"
MAX_PAGE_BYTES = 1024 * 1024
_KEY_BYTES = 8
_BLOB_HEADER = struct.Struct(f"<{_KEY_BYTES}sQ")
_OPEN_PRIVATE = partial(os.open, mode=0o600)


class BlobStore:
    """Saves texts, and reads them back a page at a time. The file is opened at its first use."""

    def __init__(self, state: str, folder: str | None, owner: str, max_bytes: int) -> None:
        self._state = state
        self._path = folder and os.path.join(folder, f"blobs-{name_digest(owner)}")
        self._max_bytes = max_bytes
        self._file: IO[bytes] | None = None
        self._is_closed = False
        self._lock = trio.Lock()

    async def save(self, text: str) -> Stored:
        """Store a text, and return its locator. Raises OSError."""
        async with self._lock:
            return await trio.to_thread.run_sync(self._save, text.encode())

    async def read(self, wanted: BlobRange) -> BlobPage | None:
        """Return a page that cuts no character, or None if the locator names no blob."""
        async with self._lock:
            return await trio.to_thread.run_sync(self._read, wanted)

    async def close(self) -> None:
        async with self._lock:
            self._is_closed = True
            if self._file:
                with suppress(OSError):
                    self._file.close()

    def _open(self) -> IO[bytes]:
        if self._is_closed:
            raise OSError("the run has ended")
        if not self._file:
            if self._path:
                file: IO[bytes] = open(self._path, "a+b", opener=_OPEN_PRIVATE)  # noqa: SIM115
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
        if (offset := file.seek(0, os.SEEK_END)) + len(content) > self._max_bytes:
            raise OSError(f"a run may store {self._max_bytes} bytes (limits.blob_bytes)")
        file.writelines((_BLOB_HEADER.pack(key, len(content)), content))
        file.flush()
        if self._path:
            os.fsync(file.fileno())
        return Stored(f"{key.hex()}{offset:x}", len(content))

    def _read(self, wanted: BlobRange) -> BlobPage | None:
        fd = self._open().fileno()
        try:
            key = bytes.fromhex(wanted.locator[: 2 * _KEY_BYTES])
            offset = int(wanted.locator[2 * _KEY_BYTES :], 16)
            stored_key, size = _BLOB_HEADER.unpack(os.pread(fd, _BLOB_HEADER.size, offset))
            start = min(max(wanted.offset, 0), size)
            # A character has up to four bytes, so up to three before `start` may belong to it.
            limit = min(max(wanted.limit, 4), MAX_PAGE_BYTES)
            before = min(start, 3)
            length = min(before + limit + 1, size - start + before)
            data = os.pread(fd, length, offset + _BLOB_HEADER.size + start - before)
            first = _character_start(data, before)
            last = _character_start(data, min(first + limit, len(data)))
            start += first - before
            page = BlobPage(data[first:last].decode(), start, start + last - first, size)
        except (ValueError, OverflowError, OSError, struct.error):
            return None
        return page if stored_key == key else None


def _character_start(data: bytes, position: int) -> int:
    """Move back to the first byte of a UTF-8 character. All its others are 0b10xxxxxx."""
    while 0 < position < len(data) and data[position] & 0xC0 == 0x80:
        position -= 1
    return position
