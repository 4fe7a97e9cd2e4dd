"""Hard caps by cgroup v2."""

import errno
import time
from contextlib import suppress
from pathlib import Path

from supervisor.quota.sizes import format_size
from supervisor.settings import Quota

# The cap that each controller enforces.
CAPS = {"memory": "memory", "pids": "processes", "cpu": "cpu"}
CPU_PERIOD, MIN_CPU_QUOTA = 100_000, 1000
REMOVE_SECONDS = 5.0


class Cgroup:
    """One cgroup, by its folder. Each launch gets its own, if plugsup was delegated any."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._memory = 0

    def limit(self, quota: Quota, controllers: frozenset[str]) -> set[str]:
        """Set the caps that these controllers enforce. Return the names of those that were set."""
        self._memory = quota.memory
        limits = {
            "memory": quota.memory,
            "pids": quota.processes,
            "cpu": f"{max(MIN_CPU_QUOTA, round(quota.cpu * CPU_PERIOD))} {CPU_PERIOD}",
        }
        enforced = {name for name in controllers if self._set(f"{name}.max", limits[name])}
        if "memory" in enforced:
            self._set("memory.swap.max", 0)
            # Kill the whole tree: a part of it is of no use, and its end would go unreported.
            self._set("memory.oom.group", 1)
        return {CAPS[controller] for controller in enforced}

    def add(self, pid: int) -> None:
        (self._path / "cgroup.procs").write_text(str(pid))

    def kill_reason(self) -> str | None:
        """Why Linux killed the processes in it, if that was for lack of memory."""
        try:
            lines = (self._path / "memory.events").read_text().splitlines()
        except OSError:
            return None
        happened = {event for event, count in map(str.split, lines) if int(count)}
        if "oom_kill" not in happened:
            return None
        if "oom" in happened:
            cap = format_size(self._memory)
            return f"it ran out of memory: Linux killed it at memory = {cap} (a hard cap)"
        return "Linux killed it, below its own cap: the host or plugsup's unit ran out of memory"

    def remove(self) -> None:
        """Kill its processes, and remove it. If that fails, it is left for the next kernel."""
        self._set("cgroup.kill", 1)
        deadline = time.monotonic() + REMOVE_SECONDS
        while True:
            try:
                return self._path.rmdir()
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    return None
            time.sleep(0.01)

    def _set(self, name: str, value: object) -> bool:
        with suppress(OSError):
            (self._path / name).write_text(str(value))
            return True
        return False
