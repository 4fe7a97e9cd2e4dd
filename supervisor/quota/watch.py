"""The soft caps of one launch. All of this runs in the patrol's thread, unless it says so."""

import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from msgspec import Struct

from supervisor.quota import files, rules, tree, values
from supervisor.quota.disk_monitor import DiskMonitor, FolderCounter, UsageCounter
from supervisor.quota.values import Strength
from supervisor.settings import Quota

# A large tree is looked at less often: after this many times as long as a look took, or a second.
THRIFT, LONGEST_REST = 10, 1.0
_CORES = os.cpu_count() or 1


class WatchSpec(Struct, frozen=True):
    quota: Quota
    strengths: Mapping[str, Strength]
    kept: Sequence[str]
    temp: str | None
    # Of `kept`, and shared by the plugin's children.
    disk: UsageCounter
    # The folders that are in memory, by their paths in the child's namespace.
    tmpfs: Sequence[str] = ()


class LimitWatch:
    """Made while `pid` is still our own shim."""

    def __init__(self, terms: WatchSpec, leader: int, pid: int, survey: DiskMonitor) -> None:
        self.rss: int | None = None
        self.verdict: str | None = None
        # Set only while someone waits for a verdict, who will also see to `resume`.
        self.on_breach: Callable[[], None] | None = None
        self.is_paused = False
        self._terms, self._survey = terms, survey
        self._tree = tree.ProcessTree(leader, pid)
        self._sample = self._tree.sample()
        self._sampled_at = time.monotonic()
        self._rests_until = 0.0
        self._credit = rules.SAVINGS * terms.quota.cpu
        self._has_run = self._has_news = True
        self._signalling = threading.Lock()
        self._tallies = [terms.disk, UsageCounter(self._count_nameless)]
        if terms.temp:
            self._tallies.append(FolderCounter([terms.temp], "temp", terms.quota.temp))
        self._tmpfs: list[int] = []
        self._gauging = threading.Lock()
        self._pid = pid

    @property
    def cpu_seconds(self) -> float:
        return self._sample.cpu_seconds

    def begin(self) -> None:
        """In any worker thread. `end` must follow, even if this raises."""
        for tally in self._tallies:
            tally.readers.add(self._hear)
        for mount in self._terms.tmpfs:
            self._tmpfs.append(os.open(f"/proc/{self._pid}/root{mount}", os.O_PATH))
        self.rss = tree.memory(self._sample.folders, 0, self._terms.quota.memory)

    def end(self) -> None:
        """In any worker thread. Without a sandbox, some members may have left the group."""
        for tally in self._tallies:
            tally.readers.discard(self._hear)
        with self._gauging:
            while self._tmpfs:
                os.close(self._tmpfs.pop())
        with suppress(OSError):
            self._tree.signal(signal.SIGKILL)

    def resume(self) -> None:
        """In any worker thread."""
        with self._signalling, suppress(OSError):
            self._tree.signal(signal.SIGCONT)
            self.is_paused = False

    def needs_a_look(self, now: float) -> bool:
        if self._tree.has_run():
            self._has_run = True
        return (self._has_run or self._has_news or self.is_paused) and now >= self._rests_until

    def regroup(self, trees: Mapping[int, Mapping[int, int]]) -> None:
        if self._tree.update(trees.get(self._tree.leader, {})):
            self._has_run = True

    def look(self) -> None:
        began, self._has_news = time.thread_time(), False
        before, self._sample = self._sample, self._tree.sample()
        # The verdict is there before the process ends, for whoever sees that first.
        self.verdict = self.verdict or self._judge()
        if self.verdict:
            self._tree.signal(signal.SIGKILL)
            if tell := self.on_breach:
                tell()
        elif self._terms.strengths["cpu"] == "soft":
            self._pace(self._sample.cpu_seconds - before.cpu_seconds)
        if self._has_run:
            self._survey.request(*self._tallies)
            self._has_run = False
        rest = min(LONGEST_REST, THRIFT * (time.thread_time() - began))
        self._rests_until = time.monotonic() + rest

    def _judge(self) -> str | None:
        quota, strengths, sample = self._terms.quota, self._terms.strengths, self._sample
        if strengths["processes"] == "soft" and sample.threads > quota.processes:
            return values.too_many_processes(sample.threads, quota.processes)
        usages = [tally.usage for tally in self._tallies]
        with self._gauging:
            in_files = sum(files.filled(fd, files.INODE_BYTES) for fd in self._tmpfs)
        in_files += sum(usage.memory for usage in usages)
        self.rss = tree.memory(sample.folders, in_files, quota.memory)
        if strengths["memory"] == "soft" and self.rss > quota.memory:
            return values.ran_out("memory", self.rss, quota.memory)
        return file_breach(quota, usages)

    def _pace(self, used: float) -> None:
        now = time.monotonic()
        elapsed, self._sampled_at = now - self._sampled_at, now
        # A process that is reaped during a sample is missed in it, or counted twice.
        used = max(0.0, min(used, elapsed * _CORES))
        self._credit = rules.cpu_credit(self._credit, self._terms.quota.cpu, elapsed, used)
        if self._credit < 0 and self.on_breach:
            with self._signalling:
                # In this order: one who stops waiting clears `on_breach`, then reads `is_paused`.
                self.is_paused = True
                if self.on_breach is not None:
                    self._tree.signal(signal.SIGSTOP)
        elif self.is_paused:
            self.resume()

    def _count_nameless(self) -> files.Counting:
        return files.count_unlinked(self._sample.folders, self._terms.kept, self._terms.temp)

    def _hear(self) -> None:
        self._has_news = True


def file_breach(quota: Quota, usages: Sequence[files.FileUsage]) -> str | None:
    if fault := next((usage.fault for usage in usages if usage.fault), None):
        return f"its disk space cannot be measured: {fault}"
    if (disk := sum(usage.disk for usage in usages)) > quota.disk:
        return values.ran_out("disk", disk, quota.disk)
    if (temp := sum(usage.temp for usage in usages)) > quota.temp:
        return values.ran_out("temp", temp, quota.temp)
    return None
