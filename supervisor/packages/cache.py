"""Prepared installations on disk, and private copies for plugins that install into their folder.

Under the state folder, for each plugin by the digest of its identity:

    packages/<plugin>/<request>/current.json     an `Installation`; writing it installs
    packages/<plugin>/<request>/<edition>/tree/  never moved, since a venv knows its own path
    copies/<plugin>/<edition>/tree/              a private copy

An "edition" is one installation or copy. A process holds a shared lock on its edition, so one that
was replaced stays until nothing runs from it.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR, S_ISLNK, S_ISREG, S_IXUSR

import msgspec

from supervisor.durable import locked, name_digest, write_atomically
from supervisor.launch.folders import remove_tree
from supervisor.launch.values import RefusedError, config_refusal
from supervisor.quota import format_size
from supervisor.versioned import DamagedError, VersionError, read_versioned

FORMAT = 1
MIN_ENTRY_BYTES = 4096


class Installation(msgspec.Struct, frozen=True, kw_only=True):
    """The content of current.json, which describes the current installation of one request.

    program      Its path, relative to the tree.
    runtime      What the program runs on: a name on PATH, or a path.
    packages     What was asked for, each with the version that was installed.
    scripts      The packages that have install scripts or builds.
    was_started  Whether it had a first start.
    """

    version: int = FORMAT
    edition: str = ""
    program: str
    runtime: str
    packages: tuple[str, ...]
    scripts: tuple[str, ...] = ()
    scripts_ran: bool = False
    was_started: bool = False

    @property
    def skipped_scripts(self) -> tuple[str, ...]:
        return () if self.scripts_ran else self.scripts


class PackageCache:
    """One plugin's installations, by their request's key, and the folder for its private copies.

    Every method blocks.
    """

    def __init__(self, state: str, identity: str) -> None:
        self._folder = os.path.join(state, "packages", name_digest(identity))
        self.copies_folder = os.path.join(state, "copies", name_digest(identity))

    def find(self, key: str) -> Installation | None:
        """The current installation, or None if there is none that can be used.

        Preparing again mends one that is damaged, or whose runtime has gone. One in another format
        raises RefusedError.
        """
        try:
            record = read_versioned(self._record_path(key), Installation, FORMAT)
        except VersionError as error:
            raise RefusedError(f"{error}, or delete {self._folder}", final=True) from None
        except (FileNotFoundError, DamagedError):
            return None
        has_runtime = "/" not in record.runtime or os.path.exists(record.runtime)
        return record if has_runtime and os.path.exists(self.tree(key, record)) else None

    def acquire(self, key: str, until: ExitStack) -> Installation | None:
        """Like `find`, and keeps the installation from being deleted until `until` closes."""
        while record := self.find(key):
            if _lock_edition(os.path.dirname(self.tree(key, record)), until):
                return record
        return None

    @contextmanager
    def changing(self, wanted: Collection[str]) -> Iterator[None]:
        """Lock the cache for a change. Afterwards, delete what is neither `wanted` nor in use."""
        with locked(self._folder):
            try:
                yield
            finally:
                self._delete_unwanted(wanted)

    def new_tree(self, key: str) -> str:
        os.makedirs(folder := os.path.join(self._folder, key), 0o700, exist_ok=True)
        os.mkdir(tree := os.path.join(tempfile.mkdtemp(prefix="", dir=folder), "tree"))
        return tree

    def put(self, key: str, tree: str, record: Installation) -> None:
        """Make `tree`, which `new_tree` gave, the current installation."""
        record = msgspec.structs.replace(record, edition=Path(tree).parent.name)
        write_atomically(self._record_path(key), msgspec.json.encode(record))

    def tree(self, key: str, record: Installation) -> str:
        return os.path.join(self._folder, key, record.edition, "tree")

    def _record_path(self, key: str) -> str:
        return os.path.join(self._folder, key, "current.json")

    def _delete_unwanted(self, wanted: Collection[str]) -> None:
        records = sorted(Path(self._folder).glob("*/current.json"), key=os.path.getmtime)
        unwanted = [file for file in records if file.parent.name not in wanted]
        # The newest stay, as many as are wanted, so that the plugin's last version still starts.
        for file in unwanted[: -len(wanted)]:
            file.unlink()
        for folder in filter(Path.is_dir, Path(self._folder).iterdir()):
            with suppress(RefusedError, OSError):
                record = self.find(folder.name)
                _delete_old_editions(str(folder), record.edition if record else "")
                folder.rmdir()  # If nothing is left.


def delete_packages(state: str, identity: str) -> None:
    """Delete a plugin's prepared packages and its private copy."""
    for kind in ("packages", "copies"):
        remove_tree(os.path.join(state, kind, name_digest(identity)))


def _lock_edition(edition: str, until: ExitStack, lock: int = fcntl.LOCK_SH) -> bool:
    """Lock an edition until `until` closes. Returns False if it was deleted first."""
    try:
        fd = os.open(edition, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return False
    until.callback(os.close, fd)
    fcntl.flock(fd, lock)
    return os.path.isdir(edition)


def _delete_old_editions(folder: str, current: str) -> None:
    """Delete every edition in `folder` that is neither `current` nor in use."""
    for name in set(os.listdir(folder)) - {current}:
        edition = os.path.join(folder, name)
        with suppress(BlockingIOError, NotADirectoryError), ExitStack() as until:
            if _lock_edition(edition, until, fcntl.LOCK_EX | fcntl.LOCK_NB):
                remove_tree(edition)


def take_copy(root: str, folder: str, disk: int, until: ExitStack) -> str:
    """Return a copy of `root` as it is now, which is made in `folder` unless it is there already.

    Blocks, and refuses a copy of over `disk` bytes. The copy stays until `until` closes.
    """
    entries, size = [], 0
    for path, status in _walk(root, skipped=(".git", "__pycache__")):
        entries.append((os.path.relpath(path, root), status))
        if (size := size + max(status.st_size, MIN_ENTRY_BYTES)) > disk:
            message = f"a private copy of it would be over disk = {format_size(disk)}. Raise that"
            raise config_refusal(message, rule="over-quota")
    # The edition is named after the files alone: a folder's time changes with what is skipped.
    files = [(path, status) for path, status in entries if not S_ISDIR(status.st_mode)]
    facts = [(path, status.st_mode, status.st_size, status.st_mtime_ns) for path, status in files]
    edition = os.path.join(folder, name_digest(ascii((root, sorted(facts)))))
    with locked(folder):
        _delete_old_editions(folder, os.path.basename(edition))
        if not os.path.isdir(edition):
            draft = os.path.join(folder, "draft")
            try:
                _copy(root, entries, os.path.join(draft, "tree"))
                os.rename(draft, edition)
            finally:
                remove_tree(draft)
        _lock_edition(edition, until)
    return os.path.join(edition, "tree")


def _walk(top: str, skipped: tuple[str, ...] = ()) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each path under `top`, at any depth, a folder before its content. Follows no link."""
    remaining = [top]
    while remaining:
        with os.scandir(remaining.pop()) as entries:
            for entry in entries:
                if entry.name not in skipped:
                    status = entry.stat(follow_symlinks=False)
                    yield entry.path, status
                    if S_ISDIR(status.st_mode):
                        remaining.append(entry.path)


def _copy(root: str, entries: list[tuple[str, os.stat_result]], tree: str) -> None:
    os.makedirs(tree, 0o700)
    for path, status in entries:
        source, target = os.path.join(root, path), os.path.join(tree, path)
        if S_ISDIR(status.st_mode):
            os.mkdir(target)
        elif S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source), target)
        elif S_ISREG(status.st_mode):
            shutil.copyfile(source, target)
            os.chmod(target, 0o755 if status.st_mode & 0o111 else 0o644)
            # Build tools go by the times.
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def make_programs_executable(tree: str) -> None:
    """Mark scripts and binaries as executable: as root, chmod may do nothing in the sandbox."""
    if os.geteuid() != 0:
        return
    for path, status in _walk(tree):
        if S_ISREG(status.st_mode) and not status.st_mode & S_IXUSR:
            with open(path, "rb") as file:
                if file.read(4).startswith((b"#!", b"\x7fELF")):
                    os.fchmod(file.fileno(), 0o755)
