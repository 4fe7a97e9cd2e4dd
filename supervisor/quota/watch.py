"""Enforce the soft caps of one launch: measure its processes, and kill or pause them."""

import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from msgspec import Struct

from supervisor.quota import files, rules
from supervisor.quota.sizes import format_size
from supervisor.quota.tree import ProcessTree, memory_in_use
from supervisor.settings import Quota

# A large tree is checked less often. After a check, a watch rests for REST_FACTOR times as long as
# the check took, but for no more than MAX_REST_SECONDS.
REST_FACTOR, MAX_REST_SECONDS = 10, 1.0
_CORES = os.cpu_count() or 1
_RESOURCES = {"memory": "memory", "temp": "temp space", "disk": "disk space"}


class WatchSpec(Struct, frozen=True):
    """What a `LimitWatch` measures, and against which caps.

    disk   Counts the plugin's persistent folders. All of its children share this counter.
    temp   The child's TMPDIR, if that is on disk.
    tmpfs  The folders that are in memory, by their paths in the child's namespace.
    """

    quota: Quota
    strengths: Mapping[str, rules.Strength]
    disk: files.FolderCounter
    temp: str | None
    tmpfs: Sequence[str]


class LimitWatch:
    """Measures one child's process tree, and kills it once it is past a soft cap.

    Make it while `pid` is still plugsup's own shim. `open`, `close` and `resume` may be called in
    any worker thread, and the other methods run in the process monitor's.

    `breach` is the reason for the kill. `on_breach` is set only while a task waits for that. The
    tree is paused only then, since that task sees to it that the tree is resumed.
    """

    def __init__(self, spec: WatchSpec, leader: int, pid: int, disks: files.DiskMonitor) -> None:
        self.rss: int | None = None
        self.breach: str | None = None
        self.on_breach: Callable[[], None] | None = None
        self.is_paused = False
        self._spec, self._disks, self._pid = spec, disks, pid
        self._tree = ProcessTree(leader, pid)
        self.sample = self._tree.sample()
        self._sampled_at = time.monotonic()
        self._rests_until = 0.0
        self._cpu_credit = rules.MAX_CREDIT * spec.quota.cpu
        self._has_run = self._has_new_usage = True
        self._pause_lock = threading.Lock()
        self._counters = [spec.disk, files.UsageCounter(self._count_unlinked)]
        if spec.temp:
            self._counters.append(files.FolderCounter([spec.temp], "temp", spec.quota.temp))
        self._tmpfs_fds: list[int] = []
        self._tmpfs_lock = threading.Lock()

    def open(self) -> None:
        """Begin to measure. `close` must follow, even if this raises."""
        for counter in self._counters:
            counter.listeners.add(self._on_new_usage)
        for mount in self._spec.tmpfs:
            self._tmpfs_fds.append(os.open(f"/proc/{self._pid}/root{mount}", os.O_PATH))
        self.rss = memory_in_use(self.sample.folders, in_files=0, cap=self._spec.quota.memory)

    def close(self) -> None:
        """Stop measuring, and kill the tree. Without a sandbox, some may have left its group."""
        for counter in self._counters:
            counter.listeners.discard(self._on_new_usage)
        with self._tmpfs_lock:
            while self._tmpfs_fds:
                os.close(self._tmpfs_fds.pop())
        with suppress(OSError):
            self._tree.signal(signal.SIGKILL)

    def resume(self) -> None:
        with self._pause_lock, suppress(OSError):
            self._tree.signal(signal.SIGCONT)
            self.is_paused = False

    def needs_check(self, now: float) -> bool:
        if self._tree.has_run():
            self._has_run = True
        return (self._has_run or self._has_new_usage or self.is_paused) and now >= self._rests_until

    def update_members(self, trees: Mapping[int, Mapping[int, int]]) -> None:
        """Take this child's processes from the `trees` of a `ProcScan`."""
        if self._tree.update(trees.get(self._tree.leader, {})):
            self._has_run = True

    def check(self) -> None:
        """Measure the tree, and kill, pause or resume it as its caps require."""
        began, self._has_new_usage = time.thread_time(), False
        before, self.sample = self.sample, self._tree.sample()
        # The reason is set before the kill, for whoever notices the exit first.
        self.breach = self.breach or self._find_breach()
        if self.breach:
            self._tree.signal(signal.SIGKILL)
            if on_breach := self.on_breach:
                on_breach()
        elif self._spec.strengths["cpu"] == "soft":
            self._throttle(self.sample.cpu_seconds - before.cpu_seconds)
        if self._has_run:
            self._disks.request(*self._counters)
            self._has_run = False
        rest = min(MAX_REST_SECONDS, REST_FACTOR * (time.thread_time() - began))
        self._rests_until = time.monotonic() + rest

    def _find_breach(self) -> str | None:
        quota, strengths, sample = self._spec.quota, self._spec.strengths, self.sample
        if strengths["processes"] == "soft" and sample.threads > quota.processes:
            limit = f"over processes = {quota.processes} (a soft cap)"
            return f"it ran too many processes and threads: {sample.threads}, {limit}"
        usages = [counter.usage for counter in self._counters]
        with self._tmpfs_lock:
            in_files = sum(files.used_bytes(fd, files.INODE_BYTES) for fd in self._tmpfs_fds)
        in_files += sum(usage.memory for usage in usages)
        self.rss = memory_in_use(sample.folders, in_files, quota.memory)
        if strengths["memory"] == "soft" and self.rss > quota.memory:
            return _ran_out("memory", self.rss, quota.memory)
        return file_breach(quota, usages)

    def _throttle(self, used: float) -> None:
        """Charge `used` CPU seconds, and keep the tree paused for as long as it is in debt."""
        now = time.monotonic()
        elapsed, self._sampled_at = now - self._sampled_at, now
        # A process that is reaped during a sample is missed in it, or counted twice.
        used = max(0.0, min(used, elapsed * _CORES))
        self._cpu_credit = rules.cpu_credit(self._cpu_credit, self._spec.quota.cpu, elapsed, used)
        if self._cpu_credit < 0 and self.on_breach:
            with self._pause_lock:
                # In this order: a task that stops waiting clears `on_breach`, then reads this.
                self.is_paused = True
                if self.on_breach is not None:
                    self._tree.signal(signal.SIGSTOP)
        elif self.is_paused:
            self.resume()

    def _count_unlinked(self) -> files.Counting:
        return files.count_unlinked(self.sample.folders, self._spec.disk.folders, self._spec.temp)

    def _on_new_usage(self) -> None:
        self._has_new_usage = True


def file_breach(quota: Quota, usages: Sequence[files.FileUsage]) -> str | None:
    """The reason, if these files together are past the cap on disk or temp space."""
    if error := next((usage.error for usage in usages if usage.error), None):
        return f"its disk space cannot be measured: {error}"
    if (disk := sum(usage.disk for usage in usages)) > quota.disk:
        return _ran_out("disk", disk, quota.disk)
    if (temp := sum(usage.temp for usage in usages)) > quota.temp:
        return _ran_out("temp", temp, quota.temp)
    return None


def _ran_out(key: str, used: int, cap: int) -> str:
    amount, limit = format_size(used), format_size(cap)
    # A count of files stops as soon as it has passed the cap, so its total may say nothing.
    amount = "" if amount == limit else f"{amount} used, "
    return f"it ran out of {_RESOURCES[key]}: {amount}over {key} = {limit} (a soft cap)"
