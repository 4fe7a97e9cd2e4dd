"""The three sandbox tiers. docs/sandbox.md compares them."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack

from msgspec.structs import replace

from supervisor.launch.backend import Backend, TierReport
from supervisor.launch.linux import bubblewrap, landlock, seccomp
from supervisor.launch.linux.landlock import MOVE_ABI, SIGNAL_ABI, UNIX_SOCKET_ABI
from supervisor.launch.linux.spawn import Confinement, memory_file, spawn
from supervisor.launch.process import Process
from supervisor.launch.toolchain import Toolchains
from supervisor.launch.values import Features, LaunchSpec, RefusedError

_FILES = "files: the system, the toolchain and its folder read-only; its data, home, temp, grants"
_CALLS = "no capabilities, ptrace, mounts, new namespaces, io_uring, bpf or setuid files"
_FAKED_METADATA = "as root, its chmod, chown and utime do nothing, even in its own folders"
_LIBSECCOMP = "Install libseccomp (Debian and Ubuntu: apt install libseccomp2)."


class ShimBackend(Backend):
    """A backend that starts its program through the shim. Subclasses say how to confine it."""

    def __init__(self, toolchains: Toolchains) -> None:
        self.abi = landlock.abi_version()

    async def start(self, spec: LaunchSpec, resources: ExitStack) -> Process:
        with ExitStack() as fds:
            return await spawn(spec, self.features, self._confinement(spec, fds), resources)

    def _filter_spec(self) -> seccomp.FilterSpec:
        has_namespaces = self.features.has_user_namespace
        return seccomp.FilterSpec(has_namespaces=has_namespaces, abi=self.abi, as_root=_is_root())

    def _confinement(self, spec: LaunchSpec, fds: ExitStack) -> Confinement:
        return Confinement()


class UnconfinedBackend(ShimBackend):
    """No sandbox. The child gets only the composed environment, and limits that it could undo."""

    features = Features(tier="none")


class NamespaceBackend(ShimBackend):
    """bubblewrap's namespaces and a seccomp filter, with Landlock too if Linux has it."""

    features = Features(
        tier="namespace",
        confines=True,
        hides_folders=True,
        filters_hosts=True,
        has_tmpfs=True,
        has_user_namespace=True,
    )

    def __init__(self, toolchains: Toolchains) -> None:
        super().__init__(toolchains)
        # Not from our PATH as it stands, which may hold a plugin's activated venv.
        bwrap = shutil.which("bwrap", path=":".join(toolchains.path))
        if bwrap and not toolchains.is_reached_through_controlled(bwrap):
            self.programs = (bwrap,)

    def _confinement(self, spec: LaunchSpec, fds: ExitStack) -> Confinement:
        if not self.programs:
            raise RefusedError("bwrap is not on PATH")
        # bubblewrap loads the filter, so that its init process is under it too.
        filter_fd = memory_file(seccomp.compile_filter(self._filter_spec()), fds)
        arguments = bubblewrap.arguments(spec, filter_fd, as_root=_is_root())
        return Confinement(
            wrapper=(*self.programs, *arguments, "--"),
            wrapper_fds=(filter_fd, *(pinned.fd for pinned in (*spec.readable, *spec.writable))),
            read_only_mounts=bubblewrap.DEVICES if _is_root() else (),
            ruleset=landlock.namespace_ruleset(self.abi, fds) if self.abi >= MOVE_ABI else None,
            rules=landlock.namespace_rules(spec),
        )

    def report(self, error: str | None) -> TierReport:
        if error is not None:
            return replace(super().report(error), remedy=self._remedy(error))
        gaps = []
        if self.abi < UNIX_SOCKET_ABI:
            gaps.append(f"it cannot open Unix sockets of its own (Landlock ABI {UNIX_SOCKET_ABI})")
        if self._filter_spec().fakes_metadata_calls:
            gaps.append(_FAKED_METADATA)
        enforces = _FILES, "no network but the granted hosts", "no other process is visible", _CALLS
        return replace(super().report(error), enforces=enforces, gaps=tuple(gaps))

    def _remedy(self, error: str) -> str:
        if "not on PATH" in error or "Unknown option" in error:
            return "Install bubblewrap 0.10 or newer (Debian and Ubuntu: apt install bubblewrap)."
        if "libseccomp" in error:
            return _LIBSECCOMP
        return (
            "Allow user namespaces: on Ubuntu 24.04 and later give bwrap an AppArmor profile, "
            "elsewhere see `sysctl user.max_user_namespaces`. Docker forbids them by default."
        )


class LandlockBackend(ShimBackend):
    """Landlock and a seccomp filter, for hosts that allow no user namespaces."""

    features = Features(tier="landlock", confines=True)

    async def probe(self, plan_trial: Callable[[ExitStack], LaunchSpec]) -> str | None:
        return await super().probe(plan_trial) if self.abi else "Linux offers no Landlock here"

    def _confinement(self, spec: LaunchSpec, fds: ExitStack) -> Confinement:
        filter_spec = replace(self._filter_spec(), shares_network=spec.shares_network)

        def filter_for(pid: int) -> bytes:
            own_pid = pid if self.abi < SIGNAL_ABI else None
            return seccomp.compile_filter(replace(filter_spec, own_pid=own_pid))

        ruleset = landlock.full_ruleset(spec, self.abi, fds)
        return Confinement(ruleset=ruleset, filter_for=filter_for)

    def report(self, error: str | None) -> TierReport:
        if error is not None:
            remedy = "Use Linux 5.13 or newer, with landlock in its lsm= list and not filtered out."
            remedy = _LIBSECCOMP if "libseccomp" in error else remedy
            return replace(super().report(error), remedy=remedy)
        real_metadata = "it can change the mode, times and extended attributes of your files"
        gaps = [
            '`hosts` cannot be granted: the network is none, or all of it by network = "host"',
            "a read grant that holds plugsup's own folders, such as ~, is refused",
            "it can stat and watch any path, which shows names, sizes and times",
            "it can read other processes' command lines, and what else /proc shows to anyone",
            _FAKED_METADATA if _is_root() else real_metadata,
        ]
        if self.abi < SIGNAL_ABI:
            gaps.append(f"it cannot signal its own subprocesses (Landlock ABI {SIGNAL_ABI})")
        enforces = _FILES, "no network and no sockets", "no signal to other processes", _CALLS
        return replace(super().report(error), enforces=enforces, gaps=tuple(gaps))


_STRONGEST_FIRST = NamespaceBackend, LandlockBackend, UnconfinedBackend
BACKENDS = {backend.features.tier: backend for backend in _STRONGEST_FIRST}


def _is_root() -> bool:
    return os.geteuid() == 0
