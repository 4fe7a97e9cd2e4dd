"""A writable copy of a plugin's folder, for a plugin that installs into its own."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack

from supervisor.durable import locked, name_digest
from supervisor.launch import RefusedError
from supervisor.launch.folders import remove_tree
from supervisor.packages.cache import delete_old_editions, lock_edition
from supervisor.quota import format_size

BLOCK = 4096


def take_copy(root: str, folder: str, disk: int, until: ExitStack) -> str:
    """The copy of `root` as it is now, made in `folder` if need be. Blocks."""
    entries, size = [], 0
    for path, found in walk(root, skipped=(".git", "__pycache__")):
        entries.append((os.path.relpath(path, root), found))
        if (size := size + max(found.st_size, BLOCK)) > disk:
            message = f"a private copy of it would be over disk = {format_size(disk)}. Raise that"
            raise RefusedError(message, rule="over-quota", final=True)
    # A folder's own time changes with what is skipped in it.
    files = [(p, s.st_mode, s.st_size, s.st_mtime_ns) for p, s in entries if not _is_folder(s)]
    edition = os.path.join(folder, name_digest(ascii((root, sorted(files)))))
    with locked(folder):
        delete_old_editions(folder, os.path.basename(edition))
        if not os.path.isdir(edition):
            draft = os.path.join(folder, "draft")
            try:
                _copy(root, entries, os.path.join(draft, "tree"))
                os.rename(draft, edition)
            finally:
                remove_tree(draft)
        lock_edition(edition, until)
    return os.path.join(edition, "tree")


def walk(top: str, skipped: tuple[str, ...] = ()) -> Iterator[tuple[str, os.stat_result]]:
    """A folder comes before what it holds. No symlink is followed, and no depth is too great."""
    ahead = [top]
    while ahead:
        with os.scandir(ahead.pop()) as entries:
            for entry in (each for each in entries if each.name not in skipped):
                yield entry.path, (found := entry.stat(follow_symlinks=False))
                ahead += [entry.path] * _is_folder(found)


def _is_folder(found: os.stat_result) -> bool:
    return stat.S_ISDIR(found.st_mode)


def _copy(root: str, entries: list[tuple[str, os.stat_result]], tree: str) -> None:
    os.makedirs(tree, 0o700)
    for path, found in entries:
        source, target = os.path.join(root, path), os.path.join(tree, path)
        if _is_folder(found):
            os.mkdir(target)
        elif stat.S_ISLNK(found.st_mode):
            os.symlink(os.readlink(source), target)
        elif stat.S_ISREG(found.st_mode):
            shutil.copyfile(source, target)
            os.chmod(target, 0o755 if found.st_mode & 0o111 else 0o644)
            # Build tools go by the times.
            os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
