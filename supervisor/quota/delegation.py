"""The part of the cgroup v2 tree that was handed to us, if any was.

    <our unit>/plugsup/                  this process: one with controllers below it must be empty
    <our unit>/plugsup-<process>-<n>/    one launch

Being able to write proves nothing: root can write anywhere, and a user anywhere in their session.
"""

import itertools
import os
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from supervisor.quota import proc
from supervisor.quota.cgroup import CAPS, Cgroup

LEAF = "plugsup"
# systemd marks a unit with Delegate=yes. Only root can read the first.
MARKS = ("trusted.delegate", "user.delegate")
ASKING_SECONDS = 5.0

# These belong to the process, which may hold several kernels.
_OURS = f"{LEAF}-{os.urandom(4).hex()}-"
_serials = itertools.count()
_moving = threading.Lock()


class CgroupDelegation:
    def __init__(self, mount: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup"):
        self._mount, self._membership = Path(mount), Path(membership)
        self._root: Path | None = None
        self._controllers: frozenset[str] | None = None
        self._has_moved = False

    def controllers(self) -> frozenset[str]:
        """Those that we have, or would get. This changes nothing, and blocks only once."""
        if self._controllers is None:
            with _moving:
                if self._controllers is None:
                    self._controllers = self._offered()
        return self._controllers

    def new_cgroup(self) -> Cgroup | None:
        offered = self.controllers()
        with _moving:
            if self._root and offered and not self._has_moved:
                self._has_moved = True
                self._controllers = _move_in(self._root, offered)
        if self._root and self._controllers:
            with suppress(OSError):
                (path := self._root / f"{_OURS}{next(_serials)}").mkdir()
                return Cgroup(path)
        return None

    def _offered(self) -> frozenset[str]:
        with suppress(OSError):
            self._root = root = self._find()
            if root:
                return frozenset(CAPS.keys() & (root / "cgroup.controllers").read_text().split())
        return frozenset()

    def _find(self) -> Path | None:
        lines = self._membership.read_text().splitlines()
        name = next((line[3:] for line in lines if line.startswith("0::/")), None)
        if name is None or ".." in name.split("/"):
            return None
        own = self._mount / name.lstrip("/")
        root = own.parent if own.name == LEAF else own
        if not os.access(root / "cgroup.subtree_control", os.W_OK):
            return None
        # With someone else's cgroups or processes in it, it was delegated to them.
        if any(each.is_dir() and not each.name.startswith((LEAF, ".")) for each in root.iterdir()):
            return None
        return root if _holds_only_us(root) and _is_delegated(root, self._mount) else None


def _move_in(root: Path, offered: frozenset[str]) -> frozenset[str]:
    """Return the controllers that the cgroups of launches will have."""
    with suppress(OSError):
        if _holds_only_us(root):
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


def _is_delegated(root: Path, mount: Path) -> bool:
    for mark in MARKS:
        with suppress(OSError):
            return os.getxattr(root, mark) == b"1"
    if f"user@{os.getuid()}.service" not in root.parent.parts:
        return False
    # A user's own systemd may set no mark (252 doesn't), but it can be asked.
    question = ["systemctl", "--user", "show", "-pDelegate", "-pControlGroup", "--", root.name]
    env = {"PATH": os.defpath, "XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}"}
    try:
        answer = subprocess.run(
            question, env=env, input=b"", capture_output=True, timeout=ASKING_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False
    lines = os.fsdecode(answer.stdout).splitlines()
    return {"Delegate=yes", f"ControlGroup=/{root.relative_to(mount)}"} <= set(lines)


def _holds_only_us(root: Path) -> bool:
    return all(map(_descends_from_us, _processes(root) + _processes(root / LEAF)))


def _descends_from_us(pid: int) -> bool:
    ancestor = pid
    try:
        # A process of another PID namespace is listed as 0.
        while ancestor not in (0, os.getpid()):
            ancestor = proc.stat(ancestor).parent
    except proc.GONE:
        import psutil

        # One that has ended is no stranger, but one that is hidden from us is.
        return not psutil.pid_exists(pid)
    return ancestor != 0


def _enable(root: Path, controller: str) -> bool:
    with suppress(OSError):
        (root / "cgroup.subtree_control").write_text(f"+{controller}")
        return True
    return False


def _processes(cgroup: Path) -> list[int]:
    with suppress(FileNotFoundError):
        return list(map(int, (cgroup / "cgroup.procs").read_text().split()))
    return []
