"""Which caps Linux can enforce, with which rlimits, and how the soft CPU cap is accounted."""

from collections.abc import Collection
from resource import RLIM_INFINITY, RLIMIT_CORE, RLIMIT_NOFILE, RLIMIT_NPROC, getrlimit
from typing import Literal, TypeAlias

from attrs import fields_dict
from msgspec import Struct

from supervisor.settings import Quota

# select() cannot take more descriptors. A program that does not use it raises its own soft limit.
SELECT_FILES = 1024
# From this Linux on, RLIMIT_NPROC counts within a user namespace, and not for the whole user.
NPROC_BY_NAMESPACE = (5, 14)
# In seconds of a child's CPU share: how much it may save up, and the longest that it is paused.
MAX_CREDIT, MAX_DEBT = 1.0, 5.0

Strength: TypeAlias = Literal["hard", "soft"]
Rlimits: TypeAlias = dict[int, tuple[int, int]]


class Isolation(Struct, frozen=True, kw_only=True):
    """The features of a sandbox that decide which caps can be hard.

    has_tmpfs           The child's /tmp and /dev/shm are private, in memory, and of fixed size.
    has_user_namespace  It has a user namespace, in which RLIMIT_NPROC counts only its processes.
    """

    has_tmpfs: bool = False
    has_user_namespace: bool = False


class OverQuotaError(Exception):
    """The plugin keeps more on disk than it may, so it is not launched."""


class HostAccount(Struct, frozen=True):
    """Who runs plugsup, and on which version of Linux, which decides what Linux can enforce."""

    is_root: bool
    linux: tuple[int, ...]

    def can_limit_processes(self, isolation: Isolation) -> bool:
        is_counted = not self.is_root and self.linux >= NPROC_BY_NAMESPACE
        return isolation.has_user_namespace and is_counted

    def strengths(self, isolation: Isolation, by_cgroup: Collection[str]) -> dict[str, Strength]:
        """Whether each cap is hard or soft. `by_cgroup` are the caps that a cgroup enforces."""
        hard = {"open_files", *by_cgroup}
        if isolation.has_tmpfs:
            hard.add("temp")
        if self.can_limit_processes(isolation):
            hard.add("processes")
        return {key: "hard" if key in hard else "soft" for key in fields_dict(Quota)}

    def rlimits(self, quota: Quota, isolation: Isolation) -> Rlimits:
        """A child's rlimits, of which none is above plugsup's own hard limit.

        RLIMIT_AS and RLIMIT_DATA would break Node, and RLIMIT_FSIZE a project's large files.
        """
        files = _within_ours(RLIMIT_NOFILE, quota.open_files)
        limits = {RLIMIT_CORE: (0, 0), RLIMIT_NOFILE: (min(files, SELECT_FILES), files)}
        if self.can_limit_processes(isolation):
            # One more, for bubblewrap's init.
            processes = _within_ours(RLIMIT_NPROC, quota.processes + 1)
            limits[RLIMIT_NPROC] = (processes, processes)
        return limits


def _within_ours(limit: int, wanted: int) -> int:
    _, ceiling = getrlimit(limit)
    return wanted if ceiling == RLIM_INFINITY else min(wanted, ceiling)


def cpu_credit(credit: float, cores: float, elapsed: float, used: float) -> float:
    """The CPU seconds that a child has left to use. While that is negative, it is paused."""
    return max(-MAX_DEBT * cores, min(MAX_CREDIT * cores, credit + elapsed * cores - used))
