"""Prepared installations on disk.

Under the state folder, for each plugin by the digest of its identity:

    packages/<plugin>/<request>/current.json     a `InstallationRecord`; writing it is what installs
    packages/<plugin>/<request>/<edition>/tree/  never moved, since a venv knows its own path
    copies/<plugin>/<edition>/tree/              a private copy

A process holds a shared lock on its edition, so a replaced one stays until nothing runs from it.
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

FORMAT = 1


class InstallationRecord(msgspec.Struct, frozen=True, kw_only=True):
    version: int = FORMAT
    edition: str = ""
    # Relative to the tree.
    program: str
    runtime: str
    # What was asked for, each with the version that it came to.
    packages: tuple[str, ...]
    # The packages with install scripts or builds, and whether those were run.
    scripts: tuple[str, ...] = ()
    scripts_ran: bool = False
    was_started: bool = False


class _Versioned(msgspec.Struct):
    version: int


class PackageCache:
    """One plugin's installations, by the key of their request. Everything blocks."""

    def __init__(self, state: str, identity: str) -> None:
        self._folder = os.path.join(state, "packages", name_digest(identity))

    def find(self, key: str) -> InstallationRecord | None:
        """None too if it is damaged or its runtime has gone, which preparing again will mend."""
        try:
            content = Path(self._folder, key, "current.json").read_bytes()
            if (version := msgspec.json.decode(content, type=_Versioned).version) != FORMAT:
                message = f"its packages were prepared by a newer plugsup, in format {version}"
                raise RefusedError(f"{message}. Upgrade, or delete {self._folder}", final=True)
            record = msgspec.json.decode(content, type=InstallationRecord)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        needed = [self._tree(key, record), *[record.runtime] * ("/" in record.runtime)]
        return record if all(map(os.path.exists, needed)) else None

    def take(self, key: str, until: ExitStack) -> tuple[InstallationRecord, str] | None:
        """The current installation and its tree, which stays for as long as `until`."""
        while record := self.find(key):
            if lock_edition(os.path.dirname(tree := self._tree(key, record)), until):
                return record, tree
        return None

    @contextmanager
    def changing(self, wanted: Collection[str]) -> Iterator[None]:
        """One change at a time. Afterwards, clear away what is neither wanted nor in use."""
        with locked(self._folder):
            try:
                yield
            finally:
                self._tidy(wanted)

    def new_tree(self, key: str) -> str:
        os.makedirs(folder := os.path.join(self._folder, key), 0o700, exist_ok=True)
        os.mkdir(tree := os.path.join(tempfile.mkdtemp(prefix="", dir=folder), "tree"))
        return tree

    def put(self, key: str, tree: str, record: InstallationRecord) -> None:
        record = msgspec.structs.replace(record, edition=Path(tree).parent.name)
        write_atomically(str(Path(self._folder, key, "current.json")), msgspec.json.encode(record))

    def _tree(self, key: str, record: InstallationRecord) -> str:
        return os.path.join(self._folder, key, record.edition, "tree")

    def _tidy(self, wanted: Collection[str]) -> None:
        records = sorted(Path(self._folder).glob("*/current.json"), key=os.path.getmtime)
        # As many again stay, so that the plugin's previous version still starts.
        for spare in [each for each in records if each.parent.name not in wanted][: -len(wanted)]:
            spare.unlink()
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
    """False if it was swept away first."""
    try:
        fd = os.open(edition, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return False
    until.callback(os.close, fd)
    fcntl.flock(fd, lock)
    return os.path.isdir(edition)


def delete_old_editions(folder: str, current: str) -> None:
    """Delete the other editions, but for those in use."""
    for name in set(os.listdir(folder)) - {current}:
        with suppress(BlockingIOError, NotADirectoryError), ExitStack() as alone:
            if lock_edition(
                edition := os.path.join(folder, name), alone, fcntl.LOCK_EX | fcntl.LOCK_NB
            ):
                remove_tree(edition)
