"""Read from a trapped system call which paths it names, and what it would do to them.

This is for interceptors (notifications.py) that deal in files. `accesses_of` gives absolute paths,
as the child sees them, and `resolve` says where one leads in the child's own file system.
"""

import ctypes
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Literal, TypeAlias

from msgspec import Struct

from supervisor.launch.linux.notifications import TrappedCall, checked, libc

# look: stat and the like. write: change an existing file. create: write it, or else make it.
# link: add, remove or replace a name in its folder. connect: to the Unix socket of that name.
Operation: TypeAlias = Literal["look", "read", "run", "write", "create", "mkdir", "link", "connect"]

MAX_PATH_BYTES = 1024
_AT_FDCWD = -100
_OPENAT2, _RESOLVE_IN_ROOT = 437, 0x10
_UNIX_FAMILY = int(socket.AF_UNIX).to_bytes(2, sys.byteorder)


class FileAccess(Struct, frozen=True):
    """One thing that a call would do to one path."""

    operation: Operation
    path: str


class _PathArgument(Struct, frozen=True):
    """The positions of a call's path, and of the descriptor of the `folder` that it is relative to.

    For "read", the next argument holds the flags of `open`, and for "check" the mode of `access`.
    """

    operation: Operation | Literal["check"]
    path: int = 0
    folder: int | None = None


def _at(operation: Operation | Literal["check"], folder: int = 0) -> _PathArgument:
    return _PathArgument(operation, path=folder + 1, folder=folder)


_ARGUMENTS = {
    "stat lstat readlink chdir": [_PathArgument("look")],
    "newfstatat statx readlinkat": [_at("look")],
    "access": [_PathArgument("check")],
    "faccessat faccessat2": [_at("check")],
    "open": [_PathArgument("read")],
    "openat": [_at("read")],
    "execve": [_PathArgument("run")],
    "execveat": [_at("run")],
    "truncate": [_PathArgument("write")],
    "creat": [_PathArgument("create")],
    "mkdir": [_PathArgument("mkdir")],
    "mkdirat": [_at("mkdir")],
    "mknod unlink rmdir": [_PathArgument("link")],
    "mknodat unlinkat": [_at("link")],
    "rename": [_PathArgument("link"), _PathArgument("link", path=1)],
    "renameat renameat2": [_at("link"), _at("link", folder=2)],
    "link": [_PathArgument("look"), _PathArgument("link", path=1)],
    "linkat": [_at("look"), _at("link", folder=2)],
    "symlink": [_PathArgument("link", path=1)],
    "symlinkat": [_at("link", folder=1)],
}
_BY_CALL = {call: paths for calls, paths in _ARGUMENTS.items() for call in calls.split()}
FILE_CALLS = frozenset({*_BY_CALL, "connect", "bind"})


def accesses_of(call: TrappedCall) -> Iterator[FileAccess]:
    """What one of FILE_CALLS would do. A path that is unreadable or too long is left out."""
    if call.name in ("connect", "bind"):
        with suppress(OSError):
            if path := absolute_path(call, _socket_name(call), None):
                yield FileAccess("connect" if call.name == "connect" else "link", path)
        return
    for argument in _BY_CALL[call.name]:
        with suppress(OSError):
            name, end, _ = call.read(call.args[argument.path], MAX_PATH_BYTES).partition(b"\0")
            if end and (path := absolute_path(call, name, argument.folder)):
                yield FileAccess(_operation(argument, call.args[argument.path + 1]), path)


def resolve(pid: int, path: str) -> str | None:
    """The path without symlinks in the file system that `pid` sees, or None if nothing is there.

    Raises OSError for any other failure, as when the process has ended.
    """
    with ExitStack() as fds:
        fd = pin_in_root(pid, path, fds)
        return None if fd is None else os.readlink(f"/proc/self/fd/{fd}")


def pin_in_root(pid: int, path: str, fds: ExitStack, flags: int = 0) -> int | None:
    """Like `resolve`, but open what is there, with O_PATH. No symlink leads out to our files."""
    fds.callback(os.close, root := os.open(f"/proc/{pid}/root", os.O_PATH))
    how = (ctypes.c_uint64 * 3)(os.O_PATH | os.O_CLOEXEC | flags, 0, _RESOLVE_IN_ROOT)
    number, size = ctypes.c_long(_OPENAT2), ctypes.c_size_t(ctypes.sizeof(how))
    try:
        fd = checked(libc.syscall(number, ctypes.c_long(root), os.fsencode(path), how, size))
    except FileNotFoundError:
        return None
    fds.callback(os.close, fd)
    return fd


def _operation(argument: _PathArgument, flags: int) -> Operation:
    if argument.operation == "check":
        return "write" if flags & os.W_OK else "look"
    if argument.operation != "read":
        return argument.operation
    if flags & os.O_PATH:
        return "look"
    if flags & os.O_CREAT:
        return "create"
    return "write" if flags & (os.O_ACCMODE | os.O_TRUNC) else "read"


def _socket_name(call: TrappedCall) -> bytes:
    """The path in a Unix socket's address. Empty for any other address, or an abstract one."""
    _, address, length, *_ = call.args
    content = call.read(address, min(length & 0xFFFFFFFF, MAX_PATH_BYTES))
    name, _, _ = content[len(_UNIX_FAMILY) :].partition(b"\0")
    return name if content.startswith(_UNIX_FAMILY) else b""


def absolute_path(call: TrappedCall, name: bytes, folder: int | None) -> str | None:
    """`name`, relative to the descriptor in the argument at position `folder`, or to the cwd."""
    path = os.fsdecode(name)
    if not path or path.startswith("/"):
        return path or None
    fd = _AT_FDCWD if folder is None else ctypes.c_int(call.args[folder]).value
    start = os.readlink(f"/proc/{call.pid}/" + ("cwd" if fd == _AT_FDCWD else f"fd/{fd}"))
    return os.path.join(start, path) if start.startswith("/") else None
