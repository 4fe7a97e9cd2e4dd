"""Landlock rulesets. They are built here, and the shim enforces them on itself."""

import os
import stat
from contextlib import ExitStack, suppress

import landlockpy
from landlockpy import AccessFS, Ruleset, Scope
from landlockpy.flags import fs_for_abi, net_for_abi, scope_for_abi

from supervisor.launch.values import Plan

MOVE_ABI = 2
SIGNAL_ABI = 6
UNIX_SOCKET_ABI = 9

READ = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE
WRITE = ~(AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK | AccessFS.IOCTL_DEV)
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")


def abi_version() -> int:
    """What this kernel offers: 0 if it has no Landlock, or a filter above us hides it."""
    try:
        return landlockpy.abi_version()
    except OSError:
        return 0


def whole_sandbox(plan: Plan, abi: int, fds: ExitStack) -> int:
    """The ruleset of the landlock tier: only what the plan shows, no network, no signal out."""
    ruleset = fds.enter_context(
        Ruleset(
            handled_fs=fs_for_abi(abi),
            handled_net=net_for_abi(abi),
            scoped=scope_for_abi(abi) & (Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET),
        )
    )
    for pinned in plan.readable:
        is_folder = stat.S_ISDIR(os.fstat(pinned.fd).st_mode)
        access = READ if is_folder else READ & ~AccessFS.READ_DIR
        ruleset.allow_path(f"/proc/self/fd/{pinned.fd}", access)
    for pinned in plan.writable:
        ruleset.allow_path(f"/proc/self/fd/{pinned.fd}", WRITE)
    ruleset.allow_path("/proc", AccessFS.READ_FILE | AccessFS.READ_DIR)
    for device in DEVICES:
        with suppress(FileNotFoundError):
            ruleset.allow_path(device, AccessFS.READ_FILE | AccessFS.WRITE_FILE)
    return ruleset.fileno()


def within_namespace(abi: int, fds: ExitStack) -> int:
    """The ruleset of the namespace tier, which closes two ways that mounts leave open.

    One is a socket in a read-only folder. The other is bubblewrap's init, whose /proc/1/exe and
    /proc/1/fd lead to the host: being under any ruleset puts it out of reach.

    Any ruleset also forbids moving files between folders, unless a rule allows it. The shim adds
    that rule, because the sandbox's root folder does not exist yet.
    """
    handled = fs_for_abi(abi) & (AccessFS.RESOLVE_UNIX | AccessFS.REFER)
    return fds.enter_context(Ruleset(handled_fs=handled, handled_net=net_for_abi(0))).fileno()
