"""Make a private, writable copy of a plugin's folder, for a plugin that installs into it."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack

from supervisor.durable import locked, name_digest
from supervisor.launch.folders import remove_tree
from supervisor.launch.values import config_refusal
from supervisor.packages.cache import delete_old_editions, lock_edition
from supervisor.quota import format_size

MIN_ENTRY_BYTES = 4096


def take_copy(root: str, folder: str, disk: int, until: ExitStack) -> str:
    """Return a copy of `root` as it is now, which is made in `folder` unless it is there already.

    Blocks, and refuses a copy of over `disk` bytes. The copy stays until `until` closes.
    """
    entries, size = [], 0
    for path, status in walk(root, skipped=(".git", "__pycache__")):
        entries.append((os.path.relpath(path, root), status))
        if (size := size + max(status.st_size, MIN_ENTRY_BYTES)) > disk:
            message = f"a private copy of it would be over disk = {format_size(disk)}. Raise that"
            raise config_refusal(message, rule="over-quota")
    # The edition is named after the files alone: a folder's time changes with what is skipped.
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
    """Yield each path under `top`, at any depth, a folder before its content. Follows no link."""
    remaining = [top]
    while remaining:
        with os.scandir(remaining.pop()) as entries:
            for entry in entries:
                if entry.name not in skipped:
                    status = entry.stat(follow_symlinks=False)
                    yield entry.path, status
                    if _is_folder(status):
                        remaining.append(entry.path)


def _is_folder(status: os.stat_result) -> bool:
    return stat.S_ISDIR(status.st_mode)


def _copy(root: str, entries: list[tuple[str, os.stat_result]], tree: str) -> None:
    os.makedirs(tree, 0o700)
    for path, status in entries:
        source, target = os.path.join(root, path), os.path.join(tree, path)
        if _is_folder(status):
            os.mkdir(target)
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source), target)
        elif stat.S_ISREG(status.st_mode):
            shutil.copyfile(source, target)
            os.chmod(target, 0o755 if status.st_mode & 0o111 else 0o644)
            # Build tools go by the times.
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
