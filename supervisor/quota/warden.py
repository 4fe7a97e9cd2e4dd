"""Admit launches, and give each its guard."""

import os
import re
import resource
import threading
from collections.abc import Sequence
from weakref import WeakValueDictionary

from supervisor.quota import rules
from supervisor.quota.cgroup import CAPS
from supervisor.quota.courtesy import Courtesy
from supervisor.quota.delegation import Delegation
from supervisor.quota.guard import Crew, Guard
from supervisor.quota.patrol import Patrol
from supervisor.quota.rules import Account
from supervisor.quota.survey import FolderTally, Survey
from supervisor.quota.values import OverQuotaError, Quota, Strength
from supervisor.quota.watch import Terms, judge_files


class Warden:
    """One for each kernel. Nothing is changed or started before the first `admit`."""

    def __init__(self, delegation: Delegation | None = None, account: Account | None = None):
        linux = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        self._account = account or Account(os.getuid() == 0, linux)
        self._delegation = delegation or Delegation()
        patrol, survey = Patrol(), Survey()
        self._crew = Crew(patrol, survey, Courtesy(patrol.beat, survey.beat))
        self._disks: WeakValueDictionary[object, FolderTally] = WeakValueDictionary()
        self._lock = threading.Lock()

    def strengths(self, tier: str) -> dict[str, Strength]:
        by_cgroup = [CAPS[each] for each in self._delegation.controllers()]
        return rules.strengths(tier, self._account, by_cgroup)

    def admit(self, quota: Quota, tier: str, kept: Sequence[str], temp: str | None) -> Guard:
        """`kept` is the plugin's data and home, `temp` the child's TMPDIR. Blocks."""
        kept = tuple(kept)
        with self._lock:
            fresh = FolderTally(kept, "disk", quota.disk)
            disk = self._disks.setdefault((kept, quota.disk), fresh)
        # While another child of the plugin runs, the survey keeps the figure up to date.
        if not disk.readers or judge_files(quota, [disk.usage]):
            disk.settle()
        if verdict := judge_files(quota, [disk.usage]):
            remedy = "Remove that" if disk.usage.fault else "Raise disk, or delete files"
            raise OverQuotaError(f"{verdict}. {remedy} in {' or '.join(kept)}")
        cgroup = self._delegation.new_cgroup()
        by_cgroup = cgroup.limit(quota, self._delegation.controllers()) if cgroup else ()
        tmpfs = (temp, "/dev/shm") if temp and tier == "namespace" else ()
        strengths = rules.strengths(tier, self._account, by_cgroup)
        terms = Terms(quota, strengths, kept, None if tmpfs else temp, disk, tmpfs)
        rlimits = rules.rlimits(quota, tier, self._account, resource.getrlimit)
        return Guard(terms, rlimits, cgroup, self._crew)
