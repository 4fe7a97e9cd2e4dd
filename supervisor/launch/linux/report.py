"""What this host can enforce, and how to get more: the content of `plugsup doctor`."""

import os
from collections.abc import Mapping

from attrs import evolve, field, frozen

from supervisor.launch.launcher import Launcher
from supervisor.launch.linux.landlock import SIGNAL_ABI, UNIX_SOCKET_ABI
from supervisor.launch.linux.seccomp import FilterSpec
from supervisor.settings import Tier


@frozen
class TierReport:
    tier: Tier
    available: bool
    enforces: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()
    fault: str | None = None
    remedy: str | None = None
    # Whether each limit would be "hard" or "soft".
    limits: Mapping[str, str] = field(factory=dict)


async def report_tiers(launcher: Launcher) -> list[TierReport]:
    """A trial launch in each tier, the strongest first."""
    findings = (
        _namespace(await launcher.fault("namespace"), launcher.host.abi),
        _landlock(await launcher.fault("landlock"), launcher.host.abi),
    )
    strengths = launcher.warden.strengths
    return [evolve(f, limits=strengths(f.tier)) if f.available else f for f in findings]


_FILES = "files: the system, the toolchain and its folder read-only; its data, home, temp, grants"
_CALLS = "no capabilities, ptrace, mounts, new namespaces, io_uring, bpf or setuid files"
_OWNERLESS = "as root, its chmod, chown and utime do nothing, even in its own folders"
_LIBSECCOMP = "Install libseccomp (Debian and Ubuntu: apt install libseccomp2)."


def _namespace(fault: str | None, abi: int) -> TierReport:
    if fault is None:
        gaps = []
        if abi < UNIX_SOCKET_ABI:
            gaps.append(f"it cannot open Unix sockets of its own (Landlock ABI {UNIX_SOCKET_ABI})")
        if FilterSpec("namespace", abi, os.geteuid() == 0).is_ownerless:
            gaps.append(_OWNERLESS)
        enforces = (_FILES, "no network but the granted hosts", "no other process is visible")
        return TierReport("namespace", True, (*enforces, _CALLS), tuple(gaps))
    if "not on PATH" in fault or "Unknown option" in fault:
        remedy = "Install bubblewrap 0.10 or newer (Debian and Ubuntu: apt install bubblewrap)."
    elif "libseccomp" in fault:
        remedy = _LIBSECCOMP
    else:
        remedy = (
            "Allow user namespaces: on Ubuntu 24.04 and later give bwrap an AppArmor profile, "
            "elsewhere see `sysctl user.max_user_namespaces`. Docker forbids them by default."
        )
    return TierReport("namespace", False, fault=fault, remedy=remedy)


def _landlock(fault: str | None, abi: int) -> TierReport:
    if fault is not None:
        remedy = "Use Linux 5.13 or newer, with landlock in its lsm= list and not filtered out."
        return TierReport(
            "landlock", False, fault=fault, remedy=_LIBSECCOMP if "libseccomp" in fault else remedy
        )
    gaps = [
        '`hosts` cannot be granted: the network is none, or all of it by network = "host"',
        "a read grant that holds plugsup's own folders, such as ~, is refused",
        "it can stat and watch any path, which shows names, sizes and times",
        "it can read other processes' command lines, and what else /proc shows to anyone",
    ]
    if os.geteuid() == 0:
        gaps.append(_OWNERLESS)
    else:
        gaps.append("it can change the mode, times and extended attributes of your files")
    if abi < SIGNAL_ABI:
        gaps.append(f"it cannot signal its own subprocesses (Landlock ABI {SIGNAL_ABI})")
    enforces = (_FILES, "no network and no sockets", "no signal to other processes", _CALLS)
    return TierReport("landlock", True, enforces, tuple(gaps))
