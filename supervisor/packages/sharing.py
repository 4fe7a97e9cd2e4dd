"""Store each file of prepared installations once, by hard links.

`shared-files/` in the state folder has one more link to each such file, named by the hash of its
content. It is only an index: a file whose last link is there is deleted, and the whole folder may
be deleted too. The links lie in a folder with a random name, which a child in the landlock tier
cannot list: it could change the mode of any file whose path it can guess.

Whoever could change one link would change them all. So a shared file is always a copy that plugsup
made, which no package's code has had open, and it replaces only a file with the very same bytes.
A child that could write it or change its mode gets files of its own.
"""

import filecmp
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress

from supervisor.durable import ensure_state_folder, locked
from supervisor.packages.trees import walk

FOLDER = "shared-files"
BLOCK_BYTES = 512
MAX_DEPTH = 200


def share_files(state: str, tree: str) -> None:
    """Replace each file in `tree` by a link to an identical one. Whatever can't be, stays."""
    with locked(top := ensure_state_folder(state, FOLDER)), suppress(OSError):
        index = next(_indexes(top), None) or tempfile.mkdtemp(prefix="", dir=top)
        entries = list(walk(tree))
        # To delete so deep a tree, `remove_tree` would change the modes of the files in it.
        if any(path.count("/") > MAX_DEPTH for path, _ in entries):
            return
        # It would do so too if a folder were read-only.
        os.chmod(tree, 0o755)
        for path, status in entries:
            if stat.S_ISDIR(status.st_mode):
                os.chmod(path, 0o755)
            # With many links or with holes, a file is far more to read than a quota has counted.
            is_plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
            if is_plain and 0 < status.st_size <= 16 * BLOCK_BYTES * status.st_blocks:
                with suppress(OSError):
                    _share(path, 0o555 if status.st_mode & stat.S_IXUSR else 0o444, index)


def _share(path: str, mode: int, index: str) -> None:
    with open(path, "rb", buffering=0) as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    entry, draft = f"{index}/{digest[:40]}-{mode:o}", f"{index}/draft-{os.urandom(8).hex()}"
    try:
        if not _is_intact(entry, mode, path):
            shutil.copyfile(path, draft)
            os.chmod(draft, mode)
            os.replace(draft, entry)
        os.link(entry, draft)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _is_intact(entry: str, mode: int, twin: str) -> bool:
    try:
        status = os.lstat(entry)
        return status.st_mode == stat.S_IFREG | mode and filecmp.cmp(entry, twin, shallow=False)
    except OSError:
        return False


def delete_unused_files(state: str) -> None:
    """Delete the shared files that no installation has any more."""
    if os.path.isdir(top := os.path.join(state, FOLDER)):
        with locked(top), suppress(OSError):
            for index in _indexes(top):
                for path, status in walk(index):
                    if status.st_nlink == 1:
                        os.unlink(path)


def _indexes(top: str) -> Iterator[str]:
    return filter(os.path.isdir, [os.path.join(top, name) for name in sorted(os.listdir(top))])
