"""Say which of the paths that a child chose may be looked up outside its sandbox.

To look up a name in an automounter's folder, such as /net/HOST or /afs/CELL, makes this machine
resolve that name and connect to it. A child with no network could send data out that way.
"""

import os
from pathlib import Path

from supervisor.launch.containment import is_within
from supervisor.launch.view import MAX_SYMLINKS

MOUNTS = "/proc/self/mounts"
# The work on a path grows with the square of its depth.
MAX_DEPTH, MAX_LENGTH = 48, 1024


class LookupGuard:
    """Knows this host's automounters as they are now. It blocks."""

    def __init__(self) -> None:
        self._automounters: set[str] = set()
        self._mounted: set[str] = set()
        for line in os.fsdecode(Path(MOUNTS).read_bytes()).split("\n")[:-1]:
            _, folder, kind, options, *_ = line.split(" ")
            self._mounted.add(folder := folder.replace("\\040", " "))
            if kind == "afs" or (kind == "autofs" and "indirect" in options.split(",")):
                self._automounters.add(folder)

    def allows(self, path: str) -> bool:
        if len(path) > MAX_LENGTH or path.count("/") > MAX_DEPTH:
            return False
        return not (self._automounters and self._would_mount(path))

    def _would_mount(self, path: str) -> bool:
        """Follow the path as Linux would, and stop short of a step that may mount something."""
        folder, remaining, links = "/", path.split("/"), 0
        while remaining and links <= MAX_SYMLINKS:
            step = os.path.normpath(os.path.join(folder, remaining.pop(0)))
            is_in_use = step in self._mounted or is_within(os.path.expanduser("~"), step)
            if os.path.dirname(step) in self._automounters and not is_in_use:
                return True
            try:
                target = os.readlink(step)
            except OSError:
                folder = step
            else:
                folder, links = "/" if target.startswith("/") else folder, links + 1
                remaining[:0] = target.split("/")
        return bool(remaining)
