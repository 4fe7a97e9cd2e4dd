"""Write a stranger's files into a new folder, and nowhere else.

Symlinks are made last, so no write ever passes through one; and only those that stay inside.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from supervisor.bundle.limits import MIB
from supervisor.install.budget import InstallBudget
from supervisor.store.installed import InstallError

MAX_PATH = 2000
MAX_NAME = 255
MAX_DEPTH = 100
MAX_HOPS = 40


class TreeWriter:
    def __init__(self, root: str, budget: InstallBudget, doing: str) -> None:
        os.mkdir(root)
        os.chmod(root, 0o755)
        self.size = 0
        # What was not taken, by its path, with the reason.
        self.left_out: dict[str, str] = {}
        self._root, self._budget, self._doing = root, budget, doing
        self._count = 0
        self._folders = {""}
        self._links: dict[str, str] = {}

    def folder(self, name: str) -> None:
        with self._entry(name) as path:
            if path:
                self._make_folders(path)

    def file(self, name: str, content: IO[bytes], size: int, mode: int) -> None:
        """It takes exactly `size` bytes of `content`. Of `mode`, it takes whether it runs."""
        with self._entry(name) as path:
            self._budget.spend(self._doing, self.size + size, self._count)
            with open(f"{self._root}/{path}" if path else os.devnull, "xb" if path else "wb") as to:
                while size:
                    if not (piece := content.read(min(size, MIB))):
                        raise InstallError(f"{name[:200]} is cut short. Fetch it again")
                    size -= to.write(piece)
                    self.size += len(piece)
                    self._budget.spend(self._doing, self.size, self._count)
                if path:
                    os.fchmod(to.fileno(), 0o755 if mode & 0o100 else 0o644)

    def copy(self, name: str, original: str) -> None:
        """A hard link becomes a file of its own."""
        if not os.path.isfile(path := f"{self._root}/{_normal(original)}"):
            raise InstallError(f"{name[:200]} is a hard link to no file of the archive")
        with open(path, "rb") as content:
            facts = os.fstat(content.fileno())
            self.file(name, content, facts.st_size, facts.st_mode)

    def link(self, name: str, target: str) -> None:
        with self._entry(name) as path:
            if not 0 < len(target) <= MAX_PATH or "\0" in target:
                raise InstallError(f"the symlink {name[:200]} has no usable target")
            if path:
                self._links[path] = target

    def finish(self) -> None:
        for path, target in self._links.items():
            self._budget.spend(self._doing, self.size, self._count)
            if os.path.lexists(f"{self._root}/{path}"):
                raise InstallError(f"{path[:200]} is both a symlink and a folder or file")
            if self._stays_inside(path):
                os.symlink(target, f"{self._root}/{path}")
            else:
                self.left_out[path] = "a symlink that leads outside"

    @contextmanager
    def _entry(self, name: str) -> Iterator[str]:
        """Its path, with the folders above it made. Empty for what is dropped."""
        self._count += 1
        self._budget.spend(self._doing, self.size, self._count)
        path = _normal(name)
        # A repository's own config can hold credentials, and commands for any git that comes by.
        if ".git" in path.lower().split("/"):
            path = ""
        try:
            self._make_folders(path.rpartition("/")[0])
            yield path
        except FileExistsError:
            raise InstallError(f"it holds {path[:200]}, or a folder above that, twice") from None

    def _make_folders(self, path: str) -> None:
        if path not in self._folders:
            parent = path.rpartition("/")[0]
            self._count += parent not in self._folders  # Nobody listed it, but it takes room.
            self._make_folders(parent)
            os.mkdir(f"{self._root}/{path}")
            os.chmod(f"{self._root}/{path}", 0o755)
            self._folders.add(path)

    def _stays_inside(self, path: str) -> bool:
        """At every step of the way, so that it holds wherever the tree is moved."""
        at: list[str] = []
        ahead, hops = path.split("/")[::-1], 0
        while ahead:
            if (step := ahead.pop()) == "..":
                if not at:
                    return False
                at.pop()
            elif step not in ("", "."):
                if (target := self._links.get("/".join([*at, step]))) is None:
                    at.append(step)
                elif target.startswith("/") or (hops := hops + 1) > MAX_HOPS:
                    return False
                else:
                    ahead += target.split("/")[::-1]
                if len(at) > MAX_DEPTH:
                    return False
        return True


def _normal(name: str) -> str:
    steps = [step for step in name.split("/") if step not in ("", ".")]
    if name.startswith("/") or ".." in steps or "\0" in name:
        raise InstallError(f"it holds the path {name[:200]}, which leads outside. Do not use it")
    longest = max(map(len, os.fsencode(name).split(b"/")))
    if len(os.fsencode(name)) > MAX_PATH or longest > MAX_NAME or len(steps) > MAX_DEPTH:
        raise InstallError(f"it holds a path that is too long or deep: {name[:200]}")
    return "/".join(steps)
