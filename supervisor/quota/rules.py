"""Which caps Linux can enforce, with which rlimits, and the pace that `cpu` allows. Pure."""

import resource
from collections.abc import Callable, Collection

from attrs import fields_dict
from msgspec import Struct

from supervisor.quota.values import Strength
from supervisor.settings import Quota

# select() cannot take a higher descriptor. A program that can raises its own soft limit.
SELECTABLE = 1024
# From here on, RLIMIT_NPROC counts within a user namespace, rather than all of a user's processes.
NPROC_BY_NAMESPACE = (5, 14)
# In seconds of the allowance: what a child may save up, and the longest pause that it can earn.
SAVINGS, DEBT = 1.0, 5.0


class HostAccount(Struct, frozen=True):
    is_root: bool
    linux: tuple[int, ...]

    def can_limit_processes(self, tier: str) -> bool:
        return tier == "namespace" and not self.is_root and self.linux >= NPROC_BY_NAMESPACE


def strengths(tier: str, account: HostAccount, by_cgroup: Collection[str]) -> dict[str, Strength]:
    hard = {"open_files", *by_cgroup}
    if tier == "namespace":
        hard.add("temp")
    if account.can_limit_processes(tier):
        hard.add("processes")
    return {key: "hard" if key in hard else "soft" for key in fields_dict(Quota)}


def rlimits(
    quota: Quota, tier: str, account: HostAccount, ours: Callable[[int], tuple[int, int]]
) -> dict[int, tuple[int, int]]:
    """RLIMIT_AS and RLIMIT_DATA would break Node, and RLIMIT_FSIZE a project's large files."""

    def within_ours(limit: int, wanted: int) -> int:
        ceiling = ours(limit)[1]
        return wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)

    files = within_ours(resource.RLIMIT_NOFILE, quota.open_files)
    limits = {resource.RLIMIT_CORE: (0, 0), resource.RLIMIT_NOFILE: (min(files, SELECTABLE), files)}
    if account.can_limit_processes(tier):
        # One more, for bubblewrap's init.
        processes = within_ours(resource.RLIMIT_NPROC, quota.processes + 1)
        limits[resource.RLIMIT_NPROC] = (processes, processes)
    return limits


def cpu_credit(credit: float, cores: float, elapsed: float, used: float) -> float:
    """The CPU seconds that a child has in hand. While that is negative, it is paused."""
    return max(-DEBT * cores, min(SAVINGS * cores, credit + elapsed * cores - used))
