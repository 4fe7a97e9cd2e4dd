"""Note, while a child runs, each use of a path that its sandbox will not let succeed."""

import os
import socket
import threading
from contextlib import suppress

from supervisor.launch.containment import enclosing_folder, is_within
from supervisor.launch.linux.file_calls import (
    FILE_CALLS,
    MAX_PATH_BYTES,
    FileAccess,
    accesses_of,
    resolve,
)
from supervisor.launch.linux.journals import SUFFIXES, Journals
from supervisor.launch.linux.notifications import TrappedCall
from supervisor.launch.values import Features, LaunchSpec

# A start of Node misses some thousands of paths. Only the latest are kept.
MAX_MISSES = 8000


class Watch:
    """An interceptor that only looks. `handle` runs in the thread that serves trapped calls.

    wants_network  It asked for an Internet socket, in a tier that gives it none.
    """

    def __init__(self, spec: LaunchSpec, features: Features) -> None:
        self.spec, self.features = spec, features
        has_no_sockets = not (features.filters_hosts or spec.shares_network)
        self.calls = FILE_CALLS | {"socket"} if has_no_sockets else FILE_CALLS
        self.wants_network = False
        self._writable = {"/dev", "/proc", *(pinned.path for pinned in spec.writable)}
        if any(isinstance(each, Journals) for each in spec.interceptors):
            suffixes = list(map(os.fsdecode, SUFFIXES))
            self._writable |= {each.path + suffix for each in spec.writable for suffix in suffixes}
        self._shown = {*self._writable, *(pinned.path for pinned in spec.readable)}
        self._lock = threading.Lock()
        self._misses: dict[FileAccess, None] = {}
        self._created: set[str] = set()

    def handle(self, call: TrappedCall) -> bool:
        if call.name == "socket":
            # Not AF_INET6, with which libraries only test whether the host has it.
            self.wants_network |= call.args[0] == socket.AF_INET
            return False
        for access in accesses_of(call):
            with suppress(OSError):
                if len(access.path) <= MAX_PATH_BYTES and self._will_fail(access, call.pid):
                    self._note(access)
        return False

    def misses(self) -> list[FileAccess]:
        """What failed, the latest last. A path that the child went on to make is left out."""
        with self._lock:
            misses, created = list(self._misses), set(self._created)
        return [miss for miss in misses if os.path.normpath(miss.path) not in created]

    def may_read(self, real: str) -> bool:
        """Whether the child is shown this path of the host's."""
        shown = enclosing_folder(real, self._shown)
        hidden = enclosing_folder(real, self.spec.hidden)
        return shown is not None and len(shown) > len(hidden or "")

    def leads_to_shown(self, folder: str) -> bool:
        return any(is_within(path, folder) for path in (*self._shown, self.spec.temp))

    def may_write(self, real: str) -> bool:
        return enclosing_folder(real, self._shown) in self._writable

    def _can_write(self, real: str) -> bool:
        """Like `may_write`, for a path of the child's, whose /tmp is not the host's."""
        if self.features.has_tmpfs and not self.may_read(real):
            return is_within(real, self.spec.temp)
        return self.may_write(real)

    def _will_fail(self, access: FileAccess, pid: int) -> bool:
        operation, found = access.operation, resolve(pid, access.path)
        if operation == "connect":
            return not (found and self._can_write(found))
        if operation == "look":
            return found is None
        if operation in ("read", "run"):
            if found and self.features.hides_folders and not os.path.isdir(found):
                return False  # It may be a stand-in, such as the sandbox's own resolv.conf.
            return not (found and self.may_read(found))
        if found and operation == "mkdir":
            return False
        if found and operation != "link":
            return not self._can_write(found)
        folder, name = os.path.split(access.path.rstrip("/"))
        if operation == "write" or not (parent := resolve(pid, folder or "/")):
            return True
        if not self._can_write(os.path.join(parent, name)):
            return True
        with self._lock:
            if len(self._created) < MAX_MISSES:
                self._created.add(os.path.normpath(access.path))
        return False

    def _note(self, access: FileAccess) -> None:
        with self._lock:
            self._misses.pop(access, None)
            self._misses[access] = None
            if len(self._misses) > MAX_MISSES:
                del self._misses[next(iter(self._misses))]
