"""Let a child have the journals of a database file that it may write, and none of its siblings.

A journal must lie beside the database, on the host: there the user's own program looks for it, now
and after a crash. It is also made and deleted again and again, so no mount or Landlock rule can
give it alone. Instead plugsup intercepts the calls that name one, makes each call itself in the
real folder, and hands the child the result. Reads, writes and locks then go straight to the file,
except for the writes to SQLite's rollback journal: see rollback_journal.py.

A child that may only read a database sees that a journal exists, and cannot open it. So it fails,
where it would otherwise read old or half-written data.
"""

import ctypes
import errno
import os
import stat
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from msgspec import Struct

from supervisor.durable import sync_folder
from supervisor.launch.databases import opened_keeping_locks
from supervisor.launch.linux import rollback_journal
from supervisor.launch.linux.file_calls import absolute_path, pin_in_root
from supervisor.launch.linux.notifications import TrappedCall, checked, libc
from supervisor.launch.linux.seccomp import call_number
from supervisor.launch.values import PinnedPath
from supervisor.settings import MIB

# What SQLite and DuckDB add to a database's name.
_ROLLBACK = b"-journal"
SUFFIXES = (_ROLLBACK, b"-wal", b"-shm", b".wal", b".wal.checkpoint", b".wal.recovery")

_AT_EMPTY_PATH = 0x1000
_PATH_MAX, _STATX_BYTES, _STATX_BASIC = 4096, 256, 0x7FF
# The calls whose first argument is a folder's descriptor, and the older ones without that.
_AT_CALLS = {
    *("openat", "unlinkat", "renameat", "renameat2"),
    *("newfstatat", "statx", "faccessat", "faccessat2"),
}
_OLD_CALLS = {"open", "unlink", "rename", "stat", "lstat", "access"}
_WRITING_CALLS = {"pwrite64", "ftruncate", "truncate"}


class _Database(Struct, frozen=True):
    """A granted file: its open folder, its name there, and its status when it was granted."""

    folder: int
    name: bytes
    status: os.stat_result
    is_writable: bool

    def status_now(self) -> os.stat_result:
        return os.lstat(self.name, dir_fd=self.folder)


class _JournalFile(Struct, frozen=True):
    """The file `name` in the folder of `database`, which need not exist."""

    database: _Database
    name: bytes

    @property
    def is_rollback(self) -> bool:
        return self.name.endswith(_ROLLBACK)

    @contextmanager
    def pinned(self) -> Iterator[int]:
        """Raises OSError unless it is a plain file: another plugin may write its folder."""
        fd = os.open(self.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.database.folder)
        try:
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
                raise _error(errno.EACCES)
            if self.is_rollback and not rollback_journal.is_journal(fd):
                raise _error(errno.EACCES)
            yield fd
        finally:
            os.close(fd)


class Journals:
    """The interceptor that serves the journals of the `writable` and the `readable` databases."""

    def __init__(self, writable: Sequence[PinnedPath], readable: Sequence[PinnedPath]) -> None:
        self.calls = _AT_CALLS | _OLD_CALLS | (_WRITING_CALLS if writable else set())
        self._databases = []
        for pinned in (*writable, *readable):
            parent, name = os.path.split(os.fsencode(pinned.path))
            folder = os.open(parent, os.O_PATH | os.O_DIRECTORY)
            # Not with the process: our thread may still be answering its last call.
            weakref.finalize(self, os.close, folder)
            self._databases.append(_Database(folder, name, os.fstat(pinned.fd), pinned in writable))

    def handle(self, call: TrappedCall) -> bool:
        if call.name == "truncate":  # By /proc/self/fd, it would work on a read-only descriptor.
            raise _error(errno.EACCES)
        if call.name in _WRITING_CALLS:
            return self._write(call)
        journal, end = self._named_journal(call, 0)
        if journal is None:
            return False
        if "stat" in call.name or "access" in call.name:
            with journal.pinned() as pinned:
                if "stat" in call.name:
                    _write_status(call, pinned, call.args[end:])
            call.succeed()
        elif not journal.database.is_writable:
            with journal.pinned():
                raise _error(errno.EACCES)
        elif call.name.startswith("open"):
            flags, mode, *_ = call.args[end:]
            call.succeed(_open(call, journal, flags, mode))
        else:
            self._remove_or_rename(call, journal, end)
            call.succeed()
        return True

    def _remove_or_rename(self, call: TrappedCall, journal: _JournalFile, end: int) -> None:
        folder = journal.database.folder
        with journal.pinned():
            if call.name.startswith("unlink"):
                os.unlink(journal.name, dir_fd=folder)
            else:
                target, end = self._named_journal(call, end)
                if target is None or target.database is not journal.database:
                    raise _error(errno.EACCES)
                has_flags = call.name == "renameat2" and ctypes.c_int(call.args[end]).value
                if has_flags or target.is_rollback:
                    raise _error(errno.EACCES)
                os.rename(journal.name, target.name, src_dir_fd=folder, dst_dir_fd=folder)
        _sync(folder)

    def _write(self, call: TrappedCall) -> bool:
        """Write or resize a rollback journal. If the call went on, Linux would refuse it."""
        journal = self._open_rollback_journal(call)
        if journal is None:
            return False
        with journal.pinned() as pinned:
            if call.name == "ftruncate":
                rollback_journal.resize(pinned, call.args[1])
                call.succeed()
            else:
                _, address, size, offset, *_ = call.args
                content = call.read(address, min(size, MIB))
                call.succeed(rollback_journal.write(pinned, content, offset))
        return True

    def _open_rollback_journal(self, call: TrappedCall) -> _JournalFile | None:
        """The rollback journal that the call's first argument is a descriptor of, if any."""
        descriptor = f"/proc/{call.pid}/fd/{ctypes.c_int(call.args[0]).value}"
        for database in self._databases:
            with suppress(OSError):
                name = database.name + _ROLLBACK
                status = os.lstat(name, dir_fd=database.folder)
                if database.is_writable and os.path.samestat(status, os.stat(descriptor)):
                    return _JournalFile(database, name)
        return None

    def _named_journal(self, call: TrappedCall, start: int) -> tuple[_JournalFile | None, int]:
        """The journal that the arguments from position `start` name, if any, and where they end."""
        folder, end = (start, start + 2) if call.name in _AT_CALLS else (None, start + 1)
        try:
            name, _, _ = call.read(call.args[end - 1], _PATH_MAX).partition(b"\0")
            suffix = next((suffix for suffix in SUFFIXES if name.endswith(suffix)), None)
            path = suffix and absolute_path(call, name.removesuffix(suffix), folder)
        except OSError:
            return None, end
        if suffix and path and (database := self._find(call.pid, path)):
            return _JournalFile(database, database.name + suffix), end
        return None, end

    def _find(self, pid: int, path: str) -> _Database | None:
        """The database that the child means by a path, which may be a link in its HOME."""
        with ExitStack() as fds:
            try:
                fd = pin_in_root(pid, path, fds)
            except BlockingIOError:  # A rename disturbed the look-up. It may be a database's.
                raise
            except OSError:
                return None
            if fd is None:
                return None
            meant = os.fstat(fd)
        for database in self._databases:
            if os.path.samestat(meant, database.status):
                # The child still has the old file, whose journal would corrupt the new one.
                if not os.path.samestat(meant, database.status_now()):
                    raise _error(errno.ESTALE)
                return database
            with suppress(FileNotFoundError):
                if os.path.samestat(meant, database.status_now()):
                    raise _error(errno.ESTALE)
        return None


def _open(call: TrappedCall, journal: _JournalFile, flags: int, mode: int) -> int:
    """Open a journal for the child, and return the child's descriptor."""
    if flags & (os.O_PATH | os.O_DIRECTORY):
        raise _error(errno.EACCES)
    if flags & os.O_CREAT:
        try:
            _create(journal, mode)
        except FileExistsError:
            if flags & os.O_EXCL:
                raise
    access = os.O_RDONLY if journal.is_rollback else flags & os.O_ACCMODE
    with journal.pinned() as pinned, ExitStack() as fds:
        if journal.name.endswith(b"-shm"):  # The only journal that holds locks.
            fd = fds.enter_context(opened_keeping_locks(pinned, access))
        else:
            kept = flags & (os.O_APPEND | os.O_TRUNC | os.O_SYNC)
            fd = os.open(f"/proc/self/fd/{pinned}", access | kept | os.O_NONBLOCK)
            fds.callback(os.close, fd)
        return call.add_fd(fd, flags & os.O_CLOEXEC)


def _create(journal: _JournalFile, mode: int) -> None:
    """Make an empty journal, which nobody can read who cannot read the database."""
    database = journal.database
    mode &= database.status.st_mode & 0o666
    os.mknod(journal.name, stat.S_IFREG | mode, dir_fd=database.folder)
    if os.geteuid() == 0:
        with suppress(OSError), journal.pinned() as pinned:
            os.chown(f"/proc/self/fd/{pinned}", database.status.st_uid, database.status.st_gid)
    _sync(database.folder)


def _sync(folder: int) -> None:
    """The child cannot flush the real folder, and a power cut must not undo a change to it."""
    with suppress(OSError):
        sync_folder(f"/proc/self/fd/{folder}")


def _write_status(call: TrappedCall, pinned: int, args: list[int]) -> None:
    """Make the child's `stat` or `statx` call on a pinned file, and copy the result to it."""
    # The size of struct stat depends on the machine. It ends in zeros, as does struct statx.
    buffer = ctypes.create_string_buffer(b"\xff" * _STATX_BYTES, _STATX_BYTES)
    fd, flags = ctypes.c_long(pinned), ctypes.c_long(_AT_EMPTY_PATH)
    if call.name == "statx":
        _, _, address, *_ = args
        number, wanted = ctypes.c_long(call_number("statx")), ctypes.c_long(_STATX_BASIC)
        checked(libc.syscall(number, fd, b"", flags, wanted, buffer))
    else:
        address, *_ = args
        checked(libc.syscall(ctypes.c_long(call_number("newfstatat")), fd, b"", buffer, flags))
    if address >= 1 << 63:
        raise _error(errno.EFAULT)
    with open(f"/proc/{call.pid}/mem", "r+b", buffering=0) as memory:
        call.check_waiting()
        os.pwrite(memory.fileno(), buffer.raw.rstrip(b"\xff"), address)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
