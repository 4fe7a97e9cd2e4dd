"""Build Landlock rulesets, which the shim then enforces on itself."""

import ctypes
import os
import stat
from contextlib import ExitStack, suppress

import landlockpy
from landlockpy import AccessFS, Ruleset, Scope
from landlockpy.flags import fs_for_abi, net_for_abi, scope_for_abi

from supervisor.launch.linux.notifications import checked, libc
from supervisor.launch.values import LaunchSpec

# The first ABI versions that control moves between folders, signals, and named Unix sockets.
MOVE_ABI = 2
SIGNAL_ABI = 6
UNIX_SOCKET_ABI = 9
_PR_SET_NO_NEW_PRIVS, _RESTRICT_SELF = 38, 446

READ_ACCESS = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE
# A child reaches the sockets that it made itself without RESOLVE_UNIX.
WRITE_ACCESS = ~(
    AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK | AccessFS.IOCTL_DEV | AccessFS.RESOLVE_UNIX
)
FILE_ACCESS = AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE | AccessFS.EXECUTE
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
# Runtimes size their pools by these. Some stop if a file there exists and can't be read.
CAPACITY_FOLDERS = ("/sys/fs/cgroup", "/sys/devices/system/cpu")


def abi_version() -> int:
    """The Landlock ABI of this Linux: 0 if it has no Landlock, or a seccomp filter hides it."""
    with suppress(OSError):
        return landlockpy.abi_version()
    return 0


def full_ruleset(spec: LaunchSpec, abi: int, fds: ExitStack) -> int:
    """The ruleset of the landlock tier: only the paths of `spec`, and no signal to the outside."""
    network = net_for_abi(0 if spec.shares_network else abi)
    scoped = scope_for_abi(abi) & (Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET)
    ruleset = Ruleset(handled_fs=fs_for_abi(abi), handled_net=network, scoped=scoped)
    fds.enter_context(ruleset)
    for paths, access in ((spec.readable, READ_ACCESS), (spec.writable, WRITE_ACCESS)):
        for pinned in paths:
            is_folder = stat.S_ISDIR(os.fstat(pinned.fd).st_mode)
            allowed = access if is_folder else access & FILE_ACCESS
            ruleset.allow_path(f"/proc/self/fd/{pinned.fd}", allowed)
    ruleset.allow_path("/proc", AccessFS.READ_FILE | AccessFS.READ_DIR)
    for folder in CAPACITY_FOLDERS:
        with suppress(FileNotFoundError, PermissionError):
            ruleset.allow_path(folder, AccessFS.READ_FILE)
    for device in DEVICES:
        with suppress(FileNotFoundError):
            ruleset.allow_path(device, AccessFS.READ_FILE | AccessFS.WRITE_FILE)
    return ruleset.fileno()


def binding_ruleset(spec: LaunchSpec, fds: ExitStack) -> int:
    """A ruleset that allows making sockets only where the child of `spec` may."""
    handled = AccessFS.MAKE_SOCK
    ruleset = Ruleset(handled_fs=handled, handled_net=net_for_abi(0), scoped=scope_for_abi(0))
    fds.enter_context(ruleset)
    for pinned in spec.writable:
        if stat.S_ISDIR(os.fstat(pinned.fd).st_mode):
            ruleset.allow_path(f"/proc/self/fd/{pinned.fd}", AccessFS.MAKE_SOCK)
    return ruleset.fileno()


def restrict_thread(ruleset: int) -> None:
    """Put the calling thread, and no other, under a ruleset for good."""
    checked(libc.prctl(_PR_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), None, None, None))
    checked(libc.syscall(ctypes.c_long(_RESTRICT_SELF), ctypes.c_long(ruleset), None))


def namespace_ruleset(abi: int, fds: ExitStack) -> int:
    """The ruleset of the namespace tier, which closes the ways that mounts leave open.

    They are a socket in any folder, a FIFO in a read-only one, the host's abstract sockets when
    its network is shared, and bubblewrap's init, whose /proc/1/exe and /proc/1/fd lead to the
    host: being under any ruleset puts that out of reach.

    The shim adds the rules that allow writing, because their folders do not all exist yet.
    """
    handled = fs_for_abi(abi) & (AccessFS.RESOLVE_UNIX | AccessFS.REFER | AccessFS.WRITE_FILE)
    scoped = scope_for_abi(abi) & Scope.ABSTRACT_UNIX_SOCKET
    ruleset = Ruleset(handled_fs=handled, handled_net=net_for_abi(0), scoped=scoped)
    return fds.enter_context(ruleset).fileno()


def namespace_rules(spec: LaunchSpec) -> list[tuple[str, int]]:
    """The rules that the shim adds to `namespace_ruleset`, as paths with their access rights.

    The first allows moving files between folders, which any ruleset otherwise forbids.
    """
    writable = ("/dev", spec.temp, *(pinned.path for pinned in spec.writable))
    return [("/", int(AccessFS.REFER)), *((path, int(AccessFS.WRITE_FILE)) for path in writable)]
