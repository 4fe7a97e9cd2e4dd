"""Tell whether an installed tree still is what the user accepted.

Beside the tree:

    .files.json  {"version": 1, "files": {path: kind and hash}}. Whoever uses the tree holds a
                 shared lock on it, so that no update deletes a tree from under a daemon
    .stamp       "1 <hash>" of the digest and of every inode's facts, as they were when the files
                 were last read and found right. It can be deleted

Reading every file at each launch would make a restart slow. But any write, rename or chmod moves
an inode's ctime, which no program can set back: while the stamp holds, so does the digest.
"""

import errno
import fcntl
import functools
import hashlib
import json
import marshal
import os
import stat
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TypeAlias

from attrs import frozen

from supervisor.bundle import DiskFileSystem
from supervisor.durable import write_atomically
from supervisor.launch import RefusedError
from supervisor.store.installed import (
    GENERATED_PREFIX,
    InstalledPlugin,
    InstallError,
    read_record,
    real_state_path,
)

# No plugin's name begins with a dot.
LISTING_FILE, STAMP = ".files.json", ".stamp"
# A second write within one tick of the file system's clock would leave the ctime as it is.
TICK_NS = 20_000_000
COARSE_TICK_NS = 2_000_000_000

TreeListing: TypeAlias = dict[str, str]
_Inodes: TypeAlias = dict[str, os.stat_result]


def list_tree(root: str) -> TreeListing:
    return _listing(root, _inodes(root))


def listing_digest(files: TreeListing) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()


def save_listing(root: str, files: TreeListing) -> None:
    Path(root).with_name(LISTING_FILE).write_text(json.dumps({"version": 1, "files": files}))


def saved_listing(root: str) -> TreeListing:
    """It may have been changed too. The digest in the record decides."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return dict(json.loads(Path(root).with_name(LISTING_FILE).read_bytes())["files"])
    return {}


def diff_listings(old: TreeListing, new: TreeListing) -> dict[str, str]:
    return {
        path: "added" if path not in old else "changed" if path in new else "removed"
        for path in sorted(old.keys() | new.keys())
        if old.get(path) != new.get(path)
    }


class TreeVerifier:
    """The tree is not deleted for as long as this object lives, or until it is closed."""

    def __init__(self, installed: InstalledPlugin) -> None:
        self._installed = installed
        self._state, self._root = real_state_path(), installed.root
        held = ExitStack()
        self.close = weakref.finalize(self, held.close)
        with suppress(OSError):
            fd = os.open(Path(self._root).with_name(LISTING_FILE), os.O_RDONLY)
            held.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_SH)

    def verify(self) -> None:
        """Before a launch. It blocks, and raises `RefusedError`."""
        name, source = self._installed.name, self._installed.source
        try:
            record = read_record(name, self._state)
        except (InstallError, OSError) as fault:
            raise RefusedError(str(fault), final=True) from None
        if not (record and record.current and record.source == source):
            raise RefusedError("it has been removed. Reload or restart plugsup", final=True)
        if change := self.describe_change():
            again = "add` or `import" if source.startswith(GENERATED_PREFIX) else f"update {name}"
            message = f"its files are not those that were installed: {change}"
            message += f". Put them back with `plugsup {again}`"
            raise RefusedError(message, rule="tree-changed", final=True)

    def describe_change(self) -> str | None:
        """How the tree differs from its digest, if it does."""
        root, digest = self._root, self._installed.release.digest
        stamp_file, began = Path(root).with_name(STAMP), time.time_ns()
        try:
            inodes = _inodes(root)
            facts = [(p, s.st_ino, s.st_size, s.st_ctime_ns) for p, s in inodes.items()]
            stamp = b"1 " + hashlib.sha256(marshal.dumps((digest, facts), 2)).hexdigest().encode()
            with suppress(OSError):
                if stamp_file.read_bytes() == stamp:
                    return None
            files = _listing(root, inodes)
        except OSError as fault:
            return f"{fault.filename} cannot be read ({fault.strerror})"
        if listing_digest(files) != digest:
            found = [
                f"{p} was {how}" for p, how in diff_listings(saved_listing(root), files).items()
            ]
            return ", ".join(found[:3]) + ", ..." * (len(found) > 3) or "their digest differs"
        newest = max((each.st_ctime_ns for each in inodes.values()), default=0)
        if newest + (TICK_NS if newest % 1_000_000_000 else COARSE_TICK_NS) < began:
            with suppress(OSError):
                write_atomically(str(stamp_file), stamp)
        return None


def describe_tree_change(installed: InstalledPlugin) -> str | None:
    """`TreeVerifier.change`, for a caller that need not keep the tree."""
    with closing(TreeVerifier(installed)) as seal:
        return seal.describe_change()


@frozen
class VerifiedFileSystem(DiskFileSystem):
    """Skills are read when they are asked for, which may be long after the tree was checked."""

    installed: InstalledPlugin

    def read(self, root: str, parts: Sequence[str], count: int) -> bytes:
        content, path = super().read(root, parts, count), "/".join(parts)
        if len(content) < count:
            found = hashlib.sha256(content).hexdigest()
        else:
            found = _entry(f"{root}/{path}", stat.S_IFREG).removeprefix("file ")
        if self._files.get(path) not in (f"file {found}", f"program {found}"):
            raise OSError(errno.EIO, "it has been changed since it was installed")
        return content

    @functools.cached_property
    def _files(self) -> TreeListing:
        listings = (read(self.installed.root) for read in (saved_listing, list_tree))
        digest = self.installed.release.digest
        return next((each for each in listings if listing_digest(each) == digest), {})


def _inodes(root: str) -> _Inodes:
    found, ahead = {}, [""]
    while ahead:
        prefix = ahead.pop()
        # By descriptor, so that Linux does not walk the whole path for each file.
        folder = os.open(f"{root}/{prefix}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in os.listdir(folder):
                found[prefix + name] = facts = os.lstat(name, dir_fd=folder)
                if stat.S_ISDIR(facts.st_mode):
                    ahead.append(f"{prefix}{name}/")
        finally:
            os.close(folder)
    return found


def _listing(root: str, inodes: _Inodes) -> TreeListing:
    return {path: _entry(f"{root}/{path}", facts.st_mode) for path, facts in inodes.items()}


def _entry(path: str, mode: int) -> str:
    if stat.S_ISLNK(mode):
        return f"link {os.readlink(path)}"
    if not stat.S_ISREG(mode):
        return "folder" if stat.S_ISDIR(mode) else "special"
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
        hashed = hashlib.file_digest(file, "sha256")
    return f"{'program' if mode & 0o100 else 'file'} {hashed.hexdigest()}"
