"""The part of the cgroup v2 tree that was handed to us, if any was.

    <our unit>/plugsup/                  this process: one with controllers below it must be empty
    <our unit>/plugsup-<process>-<n>/    one launch

Being able to write proves nothing: root can write anywhere, and a user anywhere in their session.
"""

import itertools
import os
import threading
from contextlib import suppress
from pathlib import Path

from supervisor.quota.cgroup import CAPS, Cgroup

LEAF = "plugsup"
# systemd marks a unit with Delegate=yes. Only root can read the first.
MARKS = ("trusted.delegate", "user.delegate")

# These belong to the process, which may hold several kernels.
_OURS = f"{LEAF}-{os.urandom(4).hex()}-"
_serials = itertools.count()
_moving = threading.Lock()


class Delegation:
    def __init__(self, mount: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup"):
        self._mount, self._membership = Path(mount), Path(membership)
        self._root: Path | None = None
        self._enabled: frozenset[str] | None = None

    def controllers(self) -> frozenset[str]:
        """Those that we have, or would get. This changes nothing."""
        if self._enabled is not None:
            return self._enabled
        with suppress(OSError):
            if root := self._find():
                return _listed(root / "cgroup.controllers")
        return frozenset()

    def new_cgroup(self) -> Cgroup | None:
        with _moving:
            if self._enabled is None:
                self._enabled = self._move_in()
        if self._root and self._enabled:
            with suppress(OSError):
                (path := self._root / f"{_OURS}{next(_serials)}").mkdir()
                return Cgroup(path)
        return None

    def _find(self) -> Path | None:
        lines = self._membership.read_text().splitlines()
        name = next((line[3:] for line in lines if line.startswith("0::/")), None)
        if name is None or ".." in name.split("/"):
            return None
        own = self._mount / name.lstrip("/")
        root = own.parent if own.name == LEAF else own
        if not (os.access(root / "cgroup.subtree_control", os.W_OK) and _is_delegated(root)):
            return None
        # With someone else's cgroups or processes in it, it was delegated to them.
        if any(each.is_dir() and not each.name.startswith((LEAF, ".")) for each in root.iterdir()):
            return None
        return root if all(map(_is_ours, _processes(root) + _processes(root / LEAF))) else None

    def _move_in(self) -> frozenset[str]:
        with suppress(OSError):
            self._root = root = self._find()
            if root and (offered := _listed(root / "cgroup.controllers")):
                for leftover in root.glob(f"{LEAF}-*"):
                    if not leftover.name.startswith(_OURS):
                        Cgroup(leftover).remove()
                (root / LEAF).mkdir(exist_ok=True)
                # Ourselves first, so that whatever we start from now on is in the leaf too.
                Cgroup(root / LEAF).take(os.getpid())
                for pid in _processes(root):
                    with suppress(ProcessLookupError):
                        Cgroup(root / LEAF).take(pid)
                return frozenset(each for each in offered if _enable(root, each))
        return frozenset()


def _is_delegated(root: Path) -> bool:
    for mark in MARKS:
        with suppress(OSError):
            return os.getxattr(root, mark) == b"1"
    return False


def _is_ours(pid: int) -> bool:
    import psutil

    try:
        # A process of another PID namespace is listed as 0.
        line = [psutil.Process(pid), *psutil.Process(pid).parents()] if pid else []
    except psutil.Error as fault:
        return isinstance(fault, psutil.NoSuchProcess) and not psutil.pid_exists(pid)
    return any(process.pid == os.getpid() for process in line)


def _enable(root: Path, controller: str) -> bool:
    with suppress(OSError):
        (root / "cgroup.subtree_control").write_text(f"+{controller}")
        return True
    return False


def _processes(cgroup: Path) -> list[int]:
    with suppress(FileNotFoundError):
        return list(map(int, (cgroup / "cgroup.procs").read_text().split()))
    return []


def _listed(path: Path) -> frozenset[str]:
    return frozenset(CAPS.keys() & path.read_text().split())
