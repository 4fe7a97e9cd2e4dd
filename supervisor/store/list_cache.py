"""What servers listed when they last ran, so that the daemon need not start them to know.

Under the state folder, `lists/<digest of the root and server>.json` is {"version": 1,
"fingerprint": ..., "lists": ...}. It can be deleted at any time.
"""

import hashlib
import itertools
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from supervisor.durable import ensure_state_folder, name_digest, write_atomically
from supervisor.version import VERSION

FORMAT = 1
# The top of a plugin is looked at first, and its node_modules need not all be.
MAX_FILES = 2000


class _CacheFile(Struct):
    version: int
    fingerprint: str
    lists: Raw


class ListCache:
    def __init__(self, state: str, root: str, fingerprint: str) -> None:
        self._state = state
        self._root = root
        self._fingerprint = fingerprint

    def load(self, server: str) -> bytes:
        with suppress(OSError, ValueError, RecursionError):
            found = msgspec.json.decode(Path(self._path(server)).read_bytes(), type=_CacheFile)
            if (found.version, found.fingerprint) == (FORMAT, self._fingerprint):
                return bytes(found.lists)
        return b""

    def save(self, server: str, content: bytes) -> None:
        ensure_state_folder(self._state, "lists")
        file = _CacheFile(FORMAT, self._fingerprint, Raw(content))
        write_atomically(self._path(server), msgspec.json.encode(file))

    def _path(self, server: str) -> str:
        return os.path.join(self._state, "lists", name_digest(f"{self._root}/{server}") + ".json")


def fingerprint_of(root: str, settings: object) -> str:
    """It changes when the plugin's files, its settings or plugsup itself do."""
    files = sorted(itertools.islice(_files(root), MAX_FILES))
    return hashlib.sha256(ascii((VERSION, settings, files)).encode()).hexdigest()


def _files(root: str) -> Iterator[tuple[str, int, int]]:
    folders = deque([root])
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                if entry.name in (".git", "__pycache__"):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                    yield entry.path, 0, 0
                else:
                    found = entry.stat(follow_symlinks=False)
                    yield entry.path, found.st_size, found.st_mtime_ns
