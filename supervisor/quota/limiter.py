"""Admit launches, and give each its guard."""

import os
import re
import resource
import threading
from collections.abc import Sequence
from weakref import WeakValueDictionary

from supervisor.quota import rules
from supervisor.quota.cgroup import CAPS
from supervisor.quota.delegation import CgroupDelegation
from supervisor.quota.disk_monitor import DiskMonitor, FolderCounter
from supervisor.quota.gil_yield import GilYield
from supervisor.quota.guard import LimitGuard, Monitors
from supervisor.quota.process_monitor import ProcessMonitor
from supervisor.quota.rules import HostAccount
from supervisor.quota.values import OverQuotaError, Strength
from supervisor.quota.watch import WatchSpec, file_breach
from supervisor.settings import Quota


class Limiter:
    """One for each kernel. Nothing is changed or started before the first `admit`."""

    def __init__(
        self, delegation: CgroupDelegation | None = None, account: HostAccount | None = None
    ):
        linux = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        self._account = account or HostAccount(os.getuid() == 0, linux)
        self._delegation = delegation or CgroupDelegation()
        patrol, survey = ProcessMonitor(), DiskMonitor()
        self._crew = Monitors(patrol, survey, GilYield(patrol.beat, survey.beat))
        self._disks: WeakValueDictionary[object, FolderCounter] = WeakValueDictionary()
        self._lock = threading.Lock()

    def strengths(self, tier: str) -> dict[str, Strength]:
        by_cgroup = [CAPS[each] for each in self._delegation.controllers()]
        return rules.strengths(tier, self._account, by_cgroup)

    def admit(self, quota: Quota, tier: str, kept: Sequence[str], temp: str | None) -> LimitGuard:
        """`kept` is the plugin's data and home, `temp` the child's TMPDIR. Blocks."""
        kept = tuple(kept)
        with self._lock:
            fresh = FolderCounter(kept, "disk", quota.disk)
            disk = self._disks.setdefault((kept, quota.disk), fresh)
        # While another child of the plugin runs, the survey keeps the figure up to date.
        if not disk.readers or file_breach(quota, [disk.usage]):
            disk.settle()
        if verdict := file_breach(quota, [disk.usage]):
            remedy = "Remove that" if disk.usage.fault else "Raise disk, or delete files"
            raise OverQuotaError(f"{verdict}. {remedy} in {' or '.join(kept)}")
        cgroup = self._delegation.new_cgroup()
        by_cgroup = cgroup.limit(quota, self._delegation.controllers()) if cgroup else ()
        tmpfs = (temp, "/dev/shm") if temp and tier == "namespace" else ()
        strengths = rules.strengths(tier, self._account, by_cgroup)
        terms = WatchSpec(quota, strengths, kept, None if tmpfs else temp, disk, tmpfs)
        rlimits = rules.rlimits(quota, tier, self._account, resource.getrlimit)
        return LimitGuard(terms, rlimits, cgroup, self._crew)
