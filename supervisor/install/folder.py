"""Copy a folder without following any symlink, even one that is swapped in meanwhile."""

import os
import stat

from supervisor.install.tree import TreeWriter
from supervisor.store.installed import InstallError

_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def copy_folder(folder: str, tree: TreeWriter) -> None:
    _copy_contents(os.open(folder, _FLAGS | os.O_DIRECTORY), "", tree)
    tree.finish()


def _copy_contents(folder_fd: int, prefix: str, tree: TreeWriter) -> None:
    """Copy an open folder, without `.git`, and close it. `prefix` is its path in the tree."""
    try:
        for name in sorted(os.listdir(folder_fd)):
            try:
                if name != ".git":
                    _copy_entry(folder_fd, name, prefix + name, tree)
            except PermissionError:
                raise InstallError(f"you may not read {prefix}{name} in the source") from None
    finally:
        os.close(folder_fd)


def _copy_entry(folder_fd: int, name: str, path: str, tree: TreeWriter) -> None:
    mode = os.lstat(name, dir_fd=folder_fd).st_mode
    if stat.S_ISLNK(mode):
        tree.add_symlink(path, os.readlink(name, dir_fd=folder_fd))
    elif stat.S_ISDIR(mode):
        tree.add_folder(path)
        _copy_contents(os.open(name, _FLAGS | os.O_DIRECTORY, dir_fd=folder_fd), f"{path}/", tree)
    elif stat.S_ISREG(mode):
        with open(os.open(name, _FLAGS, dir_fd=folder_fd), "rb") as content:
            tree.add_file(path, content, os.fstat(content.fileno()).st_size, mode)
    else:
        tree.left_out[path] = "a socket, pipe or device"
