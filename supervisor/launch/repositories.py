"""Find the folder in which git keeps a worktree's or a submodule's history.

Such a checkout has a `.git` file that names a folder elsewhere. A plugin may have written that
file, so it opens nothing, and git is never run on it: the answer is only proposed to the user. It
counts only if the folder names the checkout in return, as git makes it do.
"""

import os
from contextlib import suppress

from supervisor.launch.containment import read_regular_file
from supervisor.launch.git_syntax import parse_config

MAX_BYTES = 64 * 1024


def git_folder_of(checkout: str) -> str | None:
    """The real path that git needs besides `checkout`, if that is a worktree or a submodule."""
    checkout = os.path.realpath(checkout)
    pointer = _read(os.path.join(checkout, ".git"))
    if not pointer.startswith("gitdir: ") or "\0" in pointer:
        return None
    own = os.path.realpath(os.path.join(checkout, pointer.removeprefix("gitdir: ")))

    def leads_to(named: str, expected: str) -> bool:
        return "\0" not in named and os.path.realpath(os.path.join(own, named)) == expected

    common, kind = os.path.split(os.path.dirname(own))
    if kind == "worktrees" and leads_to(_read(f"{own}/gitdir"), os.path.join(checkout, ".git")):
        return common
    for entry in parse_config(_read(f"{own}/config")):
        if entry.key == "core.worktree" and leads_to(entry.value, checkout):
            return own
    return None


def _read(path: str) -> str:
    with suppress(OSError):
        return os.fsdecode(read_regular_file(path, MAX_BYTES)).rstrip("\r\n")
    return ""
