"""The folders that a child may write: its data, its home and its temp folder.

Under the state folder:

    owners/<digest of the data path>.json   {"version": 1, "data": ..., "root": ...}
    writable/<digest of the path>.json      {"version": 1, "path": ...}, of a past workspace
    bundled/<name>/                         a bundled plugin's data
    installed/data/<slot>/                  an installed plugin's data; see store/installed.py
    homes/<name>-<digest of its identity>/  the child's HOME
    temp/<random>/                          one launch's TMPDIR, locked while it is in use
"""

import fcntl
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from attrs import frozen

from supervisor.durable import ensure_state_folder, locked, name_digest, write_atomically
from supervisor.launch.containment import is_within, pin_exactly
from supervisor.launch.values import PinnedPath, RefusedError

RECORD_FORMAT = 1
INSTALLED_PREFIX = "installed:"
TREES_FOLDER, DATA_FOLDER = "installed/trees", "installed/data"
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
KIT_FOLDER = os.path.join(PACKAGE_FOLDER, "kit")
# A wheel has them inside the package, and a checkout beside it.
_IS_CHECKOUT = os.path.exists(os.path.join(PACKAGE_FOLDER, "..", "pyproject.toml"))
BUNDLED_FOLDER = os.path.join(PACKAGE_FOLDER, "plugins")
if _IS_CHECKOUT and not os.path.exists(BUNDLED_FOLDER):
    BUNDLED_FOLDER = os.path.join(os.path.dirname(PACKAGE_FOLDER), "plugins")


def is_bundled(root: str) -> bool:
    return os.path.dirname(root) == BUNDLED_FOLDER


@frozen
class HostPaths:
    """Where things are on this host. `state` and `data_dir` have no symlinks in them."""

    state: str
    # Folders of ours that no child may see, besides `state`.
    private: tuple[str, ...] = ()
    data_dir: str | None = None
    workspace: str | None = None
    config_files: tuple[str, ...] = ()
    # Of every plugin that is configured or named, whether or not it is loaded.
    plugins: tuple[str, ...] = ()
    write_grants: tuple[str, ...] = ()
    # Other paths that we follow, as the user wrote them.
    followed: tuple[str, ...] = ()
    # What else no child may replace: our socket, our units, and bubblewrap.
    protected: tuple[str, ...] = ()

    def identity(self, root: str) -> str:
        """What a plugin's belongings are filed under. An update changes its root, but not this."""
        slots, slot = os.path.split(os.path.dirname(os.path.dirname(root)))
        return INSTALLED_PREFIX + slot if slots == os.path.join(self.state, TREES_FOLDER) else root

    def home_path(self, name: str, identity: str) -> str:
        return os.path.join(self.state, "homes", f"{name}-{name_digest(identity)}")

    def data_path(self, name: str, root: str) -> str:
        if (identity := self.identity(root)) != root:
            return os.path.join(self.state, DATA_FOLDER, identity.removeprefix(INSTALLED_PREFIX))
        if is_bundled(root):
            return os.path.join(self.state, "bundled", name)
        return os.path.join(self.data_dir or os.path.join(os.path.dirname(root), "data"), name)


def claim_data(places: HostPaths, name: str, root: str, fds: ExitStack) -> PinnedPath:
    """Create or reopen the plugin's data folder, if it is this plugin's, and prove it writable."""
    path = places.data_path(name, root)
    record = os.path.join(ensure_state_folder(places.state, "owners"), name_digest(path) + ".json")
    # It may have come in the same download as the plugin, and lead to ~/.config.
    if os.path.islink(parent := os.path.dirname(path)):
        raise RefusedError(
            f"{parent} is a symlink. If you made it, name its target with --data-dir", final=True
        )
    try:
        with locked(places.state):
            # These need no owner on record, since we alone name their folders.
            if is_bundled(root) or places.identity(root) != root:
                os.makedirs(path, 0o700, exist_ok=True)
            elif os.path.lexists(path):
                _check_owner(record, path, root)
            else:
                os.makedirs(parent, 0o700, exist_ok=True)
                # The record comes first: a kill between the two must not leave a folder unowned.
                owner = {"version": RECORD_FORMAT, "data": path, "root": root}
                write_atomically(record, json.dumps(owner).encode())
                os.mkdir(path, 0o700)
        data = pin_exactly(path, fds)
        tempfile.TemporaryFile(dir=f"/proc/self/fd/{data.fd}").close()
    except OSError as fault:
        raise RefusedError(
            f"the data folder {path} is not writable: {fault.strerror}. "
            "Choose another place with --data-dir"
        ) from None
    return data


def recorded_owners(places: HostPaths) -> dict[str, str]:
    """The data folders that we have made and that are still there, each with its plugin's."""
    records = _records(places, "owners", "data", "root")
    return {data: root for data, root in records if os.path.lexists(data)}


def remember_writable(places: HostPaths, paths: Iterable[str]) -> None:
    for path in paths:
        record = os.path.join(
            ensure_state_folder(places.state, "writable"), name_digest(path) + ".json"
        )
        if not os.path.exists(record):
            write_atomically(record, json.dumps({"version": RECORD_FORMAT, "path": path}).encode())


def formerly_writable(places: HostPaths) -> list[str]:
    return [path for (path,) in _records(places, "writable", "path")]


def _records(places: HostPaths, folder: str, *keys: str) -> Iterator[list[str]]:
    for file in Path(places.state, folder).glob("*.json"):
        with suppress(FileNotFoundError):
            yield _read_record(file, *keys)


def _read_record(file: Path, *keys: str) -> list[str]:
    """To skip one that can't be read would lift the guard that stands on it."""
    try:
        record = json.loads(file.read_bytes())
        if record["version"] != RECORD_FORMAT:
            raise OSError(f"{file} has format {record['version']!r}, written by a newer plugsup")
        return [os.path.normpath(record[key]) for key in keys]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise OSError(f"{file} is a damaged record. Restore it, or delete it") from None


def open_home(places: HostPaths, name: str, root: str, fds: ExitStack) -> PinnedPath:
    ensure_state_folder(places.state, "homes")
    path = places.home_path(name, places.identity(root))
    os.makedirs(path, 0o700, exist_ok=True)
    return pin_exactly(path, fds)


@contextmanager
def temp_folder(places: HostPaths) -> Iterator[str]:
    """A new empty folder. Those that a killed kernel left behind are removed on the way."""
    parent = ensure_state_folder(places.state, "temp")
    with ExitStack() as mine:
        with ExitStack() as abandoned, locked(places.state):
            for entry in os.listdir(parent):
                with suppress(OSError):
                    _hold(os.path.join(parent, entry), abandoned)
            path = tempfile.mkdtemp(prefix="", dir=parent)
            _hold(path, mine)
        yield path


def _hold(path: str, until: ExitStack) -> None:
    """Lock a temp folder, or fail if it is in use. It is removed when `until` closes."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    until.callback(os.close, fd)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    until.callback(remove_tree, path)


def remove_tree(path: str) -> None:
    with suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        # The child left a tree that is too deep for Python, or that it made read-only.
        for command in (["chmod", "-R", "u+rwx", path], ["rm", "-rf", path]):
            with suppress(OSError):
                subprocess.run(command, env={"PATH": os.defpath}, stderr=subprocess.DEVNULL)


def check_no_overlap(places: HostPaths, name: str, root: str, roots: dict[str, str]) -> None:
    """Refuse a layout in which a plugin could read what is not its own, or write any code."""
    data = places.data_path(name, root)
    ours = map(os.path.realpath, (places.state, *places.private))
    for other in roots.values():
        if is_within(data, other) or is_within(other, data):
            raise RefusedError(
                f"the data folder {data} overlaps the plugin at {other}. "
                "Choose another place with --data-dir",
                final=True,
            )
    for folder in (*ours, os.path.realpath(os.path.expanduser("~"))):
        if is_within(folder, root):
            raise RefusedError(
                f"the plugin's folder contains {folder}, which it must not read. "
                "Move the plugin into a folder of its own",
                final=True,
            )


def _check_owner(record: str, path: str, root: str) -> None:
    try:
        (owner,) = _read_record(Path(record), "root")
    except FileNotFoundError:
        problem = "was not created by plugsup, or it or our state folder has moved since"
    except OSError as fault:
        raise RefusedError(f"who owns {path} is unknown: {fault}", final=True) from None
    else:
        if owner == root:
            return
        problem = f"belongs to the plugin at {owner}"
    raise RefusedError(
        f"the data folder {path} {problem}. Move it away, or choose another place with --data-dir",
        final=True,
    )
