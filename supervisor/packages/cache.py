"""Prepared installations on disk.

Under the state folder, for each plugin by the digest of its identity:

    packages/<plugin>/<request>/current.json     an `InstallationRecord`; writing it installs
    packages/<plugin>/<request>/<edition>/tree/  never moved, since a venv knows its own path
    copies/<plugin>/<edition>/tree/              a private copy

An "edition" is one installation or copy. A process holds a shared lock on its edition, so one that
was replaced stays until nothing runs from it.
"""

import fcntl
import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from supervisor.durable import locked, name_digest, write_atomically
from supervisor.launch import RefusedError
from supervisor.launch.folders import remove_tree
from supervisor.versioned import DamagedError, VersionError, read_versioned

FORMAT = 1


class InstallationRecord(msgspec.Struct, frozen=True, kw_only=True):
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
    """One plugin's installations, by the key of their request. Every method blocks."""

    def __init__(self, state: str, identity: str) -> None:
        self._folder = os.path.join(state, "packages", name_digest(identity))

    def find(self, key: str) -> InstallationRecord | None:
        """The current installation, or None if there is none that can be used.

        Preparing again mends one that is damaged, or whose runtime has gone. One in another format
        raises RefusedError.
        """
        try:
            record = read_versioned(self._record_path(key), InstallationRecord, FORMAT)
        except VersionError as error:
            raise RefusedError(f"{error}, or delete {self._folder}", final=True) from None
        except (FileNotFoundError, DamagedError):
            return None
        has_runtime = "/" not in record.runtime or os.path.exists(record.runtime)
        return record if has_runtime and os.path.exists(self.tree(key, record)) else None

    def acquire(self, key: str, until: ExitStack) -> InstallationRecord | None:
        """Like `find`, and keeps the installation from being deleted until `until` closes."""
        while record := self.find(key):
            if lock_edition(os.path.dirname(self.tree(key, record)), until):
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

    def put(self, key: str, tree: str, record: InstallationRecord) -> None:
        """Make `tree`, which `new_tree` gave, the current installation."""
        record = msgspec.structs.replace(record, edition=Path(tree).parent.name)
        write_atomically(self._record_path(key), msgspec.json.encode(record))

    def tree(self, key: str, record: InstallationRecord) -> str:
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
                delete_old_editions(str(folder), record.edition if record else "")
                folder.rmdir()  # If nothing is left.


def copies_folder(state: str, identity: str) -> str:
    return os.path.join(state, "copies", name_digest(identity))


def delete_packages(state: str, identity: str) -> None:
    """Delete a plugin's prepared packages and its private copy."""
    remove_tree(os.path.join(state, "packages", name_digest(identity)))
    remove_tree(copies_folder(state, identity))


def lock_edition(edition: str, until: ExitStack, lock: int = fcntl.LOCK_SH) -> bool:
    """Lock an edition until `until` closes. Returns False if it was deleted first."""
    try:
        fd = os.open(edition, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return False
    until.callback(os.close, fd)
    fcntl.flock(fd, lock)
    return os.path.isdir(edition)


def delete_old_editions(folder: str, current: str) -> None:
    """Delete every edition in `folder` that is neither `current` nor in use."""
    for name in set(os.listdir(folder)) - {current}:
        edition = os.path.join(folder, name)
        with suppress(BlockingIOError, NotADirectoryError), ExitStack() as until:
            if lock_edition(edition, until, fcntl.LOCK_EX | fcntl.LOCK_NB):
                remove_tree(edition)
