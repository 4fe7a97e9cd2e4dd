"""A cache of each server's lists, so that the daemon can show its tools without starting it.

In the state folder, `lists/<digest of the plugin's identity and the server>.json` holds
{"version": 1, "fingerprint": ..., "lists": ...}. These files can be deleted at any time.
"""

import hashlib
import itertools
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec import Raw, Struct

from supervisor.durable import ensure_state_folder, name_digest, write_atomically
from supervisor.version import VERSION
from supervisor.versioned import FormatError, read_versioned

FORMAT = 1
# A fingerprint covers this many files. The shallowest come first, and node_modules may be cut off.
MAX_FILES = 2000


class _CacheFile(Struct):
    """The content of one file of the cache."""

    version: int
    fingerprint: str
    lists: Raw


class ListCache:
    """The cached lists of one plugin's servers. They are valid while `fingerprint` is the same."""

    def __init__(self, state: str, identity: str, fingerprint: str) -> None:
        self._state = state
        self._identity = identity
        self._fingerprint = fingerprint

    def load(self, server: str) -> bytes:
        """The saved lists, or b"" if they are missing, unreadable or out of date."""
        with suppress(OSError, FormatError):
            file = read_versioned(self._path(server), _CacheFile, FORMAT)
            if file.fingerprint == self._fingerprint:
                return bytes(file.lists)
        return b""

    def save(self, server: str, content: bytes) -> None:
        ensure_state_folder(self._state, "lists")
        file = _CacheFile(FORMAT, self._fingerprint, Raw(content))
        write_atomically(self._path(server), msgspec.json.encode(file))

    def _path(self, server: str) -> str:
        name = name_digest(f"{self._identity}/{server}")
        return os.path.join(self._state, "lists", f"{name}.json")


def fingerprint_of(root: str, settings: object) -> str:
    """A hash that changes with the plugin's files, its settings and plugsup's version."""
    files = sorted(itertools.islice(_walk(root), MAX_FILES))
    return hashlib.sha256(ascii((VERSION, settings, files)).encode()).hexdigest()


def _walk(root: str) -> Iterator[tuple[str, int, int]]:
    """Yield the path, size and modification time of each file, breadth first."""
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
                    status = entry.stat(follow_symlinks=False)
                    yield entry.path, status.st_size, status.st_mtime_ns
