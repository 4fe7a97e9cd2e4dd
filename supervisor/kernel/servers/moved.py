"""Notice that a path which a process was given now leads to another file or folder.

A sandbox holds on to the folder that it was started with, and so does a working folder. After
`mv project backup` and a fresh clone, the process would go on in the backup. So the paths are
looked at before each call. That takes microseconds on a local disk, and is done in the event loop.
A network mount may hang, and is looked at from a thread.
"""

import os
from contextlib import suppress

import trio
from msgspec import Struct

from supervisor.bundle import StdioServer
from supervisor.kernel.servers.spec import ServerSpec
from supervisor.launch.containment import enclosing_folder
from supervisor.settings import WORKSPACE

LOOK_SECONDS = 1
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "fuse", "9p", "virtiofs", "ceph", "afs", "lustre")


class GivenPath(Struct, frozen=True):
    """A path, and the device and inode to which it led. Those are None if it led nowhere."""

    path: str
    inode: tuple[int, int] | None
    is_writable: bool


class GivenPaths:
    """The paths that one process was given, as they were just before its launch."""

    def __init__(self) -> None:
        self._paths: list[GivenPath] = []
        self._may_hang = False
        self._thread = trio.CapacityLimiter(1)

    async def note(self, spec: ServerSpec, workspace: str | None, is_own_workspace: bool) -> None:
        """Look at the paths. `is_own_workspace` says that the workspace is the kernel's."""

        def look() -> tuple[list[GivenPath], bool]:
            paths = [GivenPath(path, _inode(path), writes) for path, writes in wanted.items()]
            devices = _network_devices()
            return paths, any(each.inode and each.inode[0] in devices for each in paths)

        if wanted := _paths_of(spec, workspace, is_own_workspace):
            self._paths, self._may_hang = await trio.to_thread.run_sync(
                look, abandon_on_cancel=True, limiter=self._thread
            )

    async def find_moved(self) -> GivenPath | None:
        """A path that has been moved, replaced or deleted since. The writable ones come first."""
        if not self._may_hang:
            return self._find_moved()
        with trio.move_on_after(LOOK_SECONDS):
            return await trio.to_thread.run_sync(
                self._find_moved, abandon_on_cancel=True, limiter=self._thread
            )
        return None

    def _find_moved(self) -> GivenPath | None:
        for given in self._paths:
            if _inode(given.path) != given.inode:
                return given
        return None


def _paths_of(spec: ServerSpec, workspace: str | None, is_own_workspace: bool) -> dict[str, bool]:
    """The paths that a process of this server holds on to, and whether it may write each."""
    settings, server = spec.settings, spec.server
    if not isinstance(server, StdioServer):
        return {}

    def filled(*paths: str) -> list[str]:
        paths = tuple(path.replace(WORKSPACE, workspace or WORKSPACE) for path in paths)
        return [path for path in paths if os.path.isabs(path)]

    writable = filled(*settings.write)
    folders = filled(settings.cwd.get(server.name) or server.cwd or "")
    # With no folder of its own, it may have started in the workspace: see launch/working_folder.py.
    may_be_cwd = is_own_workspace or settings.includes_workspace
    if (
        workspace
        and may_be_cwd
        and (settings.is_unconfined or enclosing_folder(workspace, writable))
    ):
        folders.append(workspace)
    paths = dict.fromkeys(folders, True)
    if not settings.is_unconfined:
        # What lies inside a writable grant is found through that, as it is now.
        outer = set(writable)
        for path in (*writable, *filled(*settings.read)):
            if not enclosing_folder(os.path.dirname(path), outer):
                paths.setdefault(path, path in outer)
    return paths


def _inode(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _network_devices() -> set[int]:
    devices = set()
    with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for line in mounts:
            mount, _, kind = line.partition(" - ")
            if kind.startswith(_NETWORK_FILE_SYSTEMS):
                _, _, device, *_ = mount.split()
                devices.add(os.makedev(*map(int, device.split(":"))))
    return devices
