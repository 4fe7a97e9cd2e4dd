"""Bind the daemon's socket safely, and decide who may connect to it."""

import fcntl
import grp
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from msgspec import Struct

from supervisor.connect.address import open_lock, peer_credentials, short_address
from supervisor.daemon.systemd import passed_socket

SO_PEERGROUPS = 59


class PeerIdentity(Struct, frozen=True):
    """The process at the other end of a connection, as Linux reports it."""

    pid: int
    user: int
    groups: frozenset[int]

    @classmethod
    def of(cls, connection: socket.socket) -> "PeerIdentity":
        pid, user, group = peer_credentials(connection)
        others = b""
        with suppress(OSError):  # With over 256 groups, only the primary one counts.
            others = connection.getsockopt(socket.SOL_SOCKET, SO_PEERGROUPS, 1024)
        return cls(pid, user, frozenset({group, *memoryview(others).cast("I")}))

    @property
    def is_operator(self) -> bool:
        return self.user in (0, os.geteuid())

    def vet_workspace(self, claimed: str | None) -> str | None:
        """The real path of the workspace that the peer names, or None if it may not have it.

        Children run as the daemon's user, so another user must own the folder or share its group.
        """
        if claimed is None or not os.path.isabs(claimed):
            return None
        with suppress(OSError, ValueError):
            real = os.path.realpath(claimed)
            real.encode()  # MCP cannot carry a name that is not UTF-8.
            if self.is_operator:
                return real
            info = os.stat(real)
            is_shared = info.st_gid in self.groups and info.st_mode & 0o070 == 0o070
            return real if info.st_uid == self.user or is_shared else None
        return None


class DaemonListener(Struct, frozen=True):
    """The listening socket. It admits the daemon's user, root and the members of `group`.

    It `is_passed` if it is systemd's.
    """

    socket: socket.socket
    path: str
    group: int | None
    is_passed: bool = False

    def admits(self, peer: PeerIdentity) -> bool:
        return peer.is_operator or self.group in peer.groups


@contextmanager
def listening(
    path: str, group_name: str | None, lock: int | None = None
) -> Iterator[DaemonListener]:
    """Listen on the socket that systemd passed, or else at `path`. Raises OSError with a remedy.

    `lock` is the socket's lock file, if that has been opened for us.
    """
    try:
        group = None if group_name is None else grp.getgrnam(group_name).gr_gid
    except KeyError:
        raise OSError(f"there is no group {group_name!r}. Create it with groupadd") from None
    with ExitStack() as stack:
        if passed := passed_socket():
            stack.enter_context(passed)
            yield DaemonListener(passed, passed.getsockname(), group, is_passed=True)
            return
        try:
            bound = _bind(path, group, lock, stack)
        except OSError as error:
            message = f"cannot listen on {path}: {error.strerror or error}"
            raise OSError(f"{message}. Name another with --socket") from None
        yield DaemonListener(bound, path, group)


def _bind(path: str, group: int | None, lock: int | None, stack: ExitStack) -> socket.socket:
    """Take the lock and bind the socket. `stack` undoes both."""
    if lock is None:
        lock = open_lock(path, 0o700 if group is None else 0o711)
    os.set_inheritable(lock, False)
    stack.callback(os.close, lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OSError("a daemon is already running there") from None
    bound = stack.enter_context(socket.socket(socket.AF_UNIX))
    with short_address(path) as address:
        _clear_stale(address)
        os.fchmod(bound.fileno(), 0o600)  # Linux gives the file the mode of the socket.
        bound.bind(address)
    stack.callback(_remove_if_ours, path, os.lstat(path))
    if group is not None:
        os.chown(path, -1, group)
        os.chmod(path, 0o660)
    bound.listen(socket.SOMAXCONN)
    return bound


def _clear_stale(address: str) -> None:
    """Remove a socket on which nobody listens. Raises OSError if anything else is there."""
    if not os.path.lexists(address):
        return
    if not stat.S_ISSOCK(os.lstat(address).st_mode):
        raise OSError("something that is not a socket has that name")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(address)
        except ConnectionRefusedError:
            os.unlink(address)
            return
    raise OSError("systemd or another program is listening there")


def _remove_if_ours(path: str, ours: os.stat_result) -> None:
    with suppress(OSError):
        if os.path.samestat(os.lstat(path), ours):
            os.unlink(path)
