"""Admit launches, and give each one its `LimitGuard`."""

import os
import re
import resource
import threading
from collections.abc import Sequence
from weakref import WeakValueDictionary

from supervisor.quota import rules
from supervisor.quota.cgroup import CAPS
from supervisor.quota.delegation import CgroupDelegation
from supervisor.quota.disk_monitor import FolderCounter
from supervisor.quota.guard import LimitGuard, Monitors
from supervisor.quota.rules import HostAccount
from supervisor.quota.values import Isolation, OverQuotaError, Strength
from supervisor.quota.watch import WatchSpec, file_breach
from supervisor.settings import Quota


class Limiter:
    """Sets up the limits of a kernel's children. It changes nothing before the first `admit`."""

    def __init__(
        self, delegation: CgroupDelegation | None = None, account: HostAccount | None = None
    ) -> None:
        linux = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        self._account = account or HostAccount(is_root=os.getuid() == 0, linux=linux)
        self._delegation = delegation or CgroupDelegation()
        self._monitors = Monitors()
        self._disks: WeakValueDictionary[object, FolderCounter] = WeakValueDictionary()
        self._lock = threading.Lock()

    def strengths(self, isolation: Isolation) -> dict[str, Strength]:
        """Whether each cap would be hard or soft, in a sandbox with this isolation."""
        by_cgroup = [CAPS[controller] for controller in self._delegation.controllers()]
        return rules.strengths(isolation, self._account, by_cgroup)

    def admit(
        self, quota: Quota, isolation: Isolation, persistent: Sequence[str], temp: str | None
    ) -> LimitGuard:
        """Prepare the limits of one launch. Blocks, and raises OverQuotaError.

        `persistent` are the folders that count towards `disk`, and `temp` is the child's TMPDIR.
        """
        with self._lock:
            counter = FolderCounter(persistent, "disk", quota.disk)
            disk = self._disks.setdefault((tuple(persistent), quota.disk), counter)
        # While another child of the plugin runs, the disk monitor keeps the figure up to date.
        if not disk.listeners or file_breach(quota, [disk.usage]):
            disk.count_now()
        if breach := file_breach(quota, [disk.usage]):
            remedy = "Remove that" if disk.usage.error else "Raise disk, or delete files"
            raise OverQuotaError(f"{breach}. {remedy} in {' or '.join(persistent)}")
        cgroup = self._delegation.new_cgroup()
        by_cgroup = cgroup.limit(quota, self._delegation.controllers()) if cgroup else ()
        tmpfs = (temp, "/dev/shm") if temp and isolation.has_tmpfs else ()
        spec = WatchSpec(
            quota=quota,
            strengths=rules.strengths(isolation, self._account, by_cgroup),
            disk=disk,
            temp=None if tmpfs else temp,
            tmpfs=tmpfs,
        )
        rlimits = rules.rlimits(quota, isolation, self._account, resource.getrlimit)
        return LimitGuard(spec, rlimits, cgroup, self._monitors)
