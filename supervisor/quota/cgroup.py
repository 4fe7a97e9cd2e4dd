"""The cgroup of one launch."""

import errno
import time
from contextlib import suppress
from pathlib import Path

from supervisor.quota.values import killed_for_memory
from supervisor.settings import Quota

# The cap that each controller enforces.
CAPS = {"memory": "memory", "pids": "processes", "cpu": "cpu"}
CPU_PERIOD, LEAST_CPU = 100_000, 1000
EMPTYING_SECONDS = 5.0


class Cgroup:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._memory = 0

    def limit(self, quota: Quota, controllers: frozenset[str]) -> set[str]:
        """Return the caps that took. The watch sees to the others."""
        self._memory = quota.memory
        limits = {
            "memory": quota.memory,
            "pids": quota.processes,
            "cpu": f"{max(LEAST_CPU, round(quota.cpu * CPU_PERIOD))} {CPU_PERIOD}",
        }
        held = {each for each in controllers if self._set(f"{each}.max", limits[each])}
        if "memory" in held:
            self._set("memory.swap.max", 0)
            # Half a plugin is of no use, and its end would go unreported.
            self._set("memory.oom.group", 1)
        return {CAPS[each] for each in held}

    def take(self, pid: int) -> None:
        (self._path / "cgroup.procs").write_text(str(pid))

    def cause(self) -> str | None:
        try:
            lines = (self._path / "memory.events").read_text().splitlines()
        except OSError:
            return None
        happened = {event for event, count in map(str.split, lines) if int(count)}
        if "oom_kill" not in happened:
            return None
        if "oom" in happened:
            return killed_for_memory(self._memory)
        return "Linux killed it, below its own cap: the host or plugsup's unit ran out of memory"

    def remove(self) -> None:
        """One that will not go is left for the next kernel."""
        self._set("cgroup.kill", 1)
        deadline = time.monotonic() + EMPTYING_SECONDS
        while True:
            try:
                return self._path.rmdir()
            except OSError as fault:
                if fault.errno != errno.EBUSY or time.monotonic() > deadline:
                    return None
            time.sleep(0.01)

    def _set(self, name: str, value: object) -> bool:
        with suppress(OSError):
            (self._path / name).write_text(str(value))
            return True
        return False
