"""Copy a folder without following any symlink, even one that is swapped in meanwhile."""

import os
import stat

from supervisor.install.tree import TreeWriter
from supervisor.store.installed import InstallError

_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def copy_folder(folder: str, tree: TreeWriter) -> None:
    _copy(os.open(folder, _FLAGS | os.O_DIRECTORY), "", tree)
    tree.finish()


def _copy(folder: int, prefix: str, tree: TreeWriter) -> None:
    try:
        for name in sorted(os.listdir(folder)):
            try:
                if name != ".git":
                    _copy_entry(folder, name, prefix + name, tree)
            except PermissionError:
                raise InstallError(f"you may not read its {prefix}{name}") from None
    finally:
        os.close(folder)


def _copy_entry(folder: int, name: str, path: str, tree: TreeWriter) -> None:
    mode = os.lstat(name, dir_fd=folder).st_mode
    if stat.S_ISLNK(mode):
        tree.link(path, os.readlink(name, dir_fd=folder))
    elif stat.S_ISDIR(mode):
        tree.folder(path)
        _copy(os.open(name, _FLAGS | os.O_DIRECTORY, dir_fd=folder), f"{path}/", tree)
    elif stat.S_ISREG(mode):
        with open(os.open(name, _FLAGS, dir_fd=folder), "rb") as content:
            tree.file(path, content, os.fstat(content.fileno()).st_size, mode)
    else:
        tree.left_out[path] = "a socket, pipe or device"
