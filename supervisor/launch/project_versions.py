"""Tell the user when a project pins another Node or Python than the one that a server runs on.

In a shell, a shim would follow the pin. Here it has no say, since a plugin may have written it. It
is only read as text, and only its digits are shown.
"""

import os
import re
import shlex
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress

from supervisor.launch.containment import read_regular_file
from supervisor.launch.toolchain import Toolchains
from supervisor.launch.view import matches

MAX_FILE_BYTES = 64 * 1024
_VERSION = r"v?(\d{1,4}(?:\.\d{1,4}){0,2})"
_LISTS = ("mise.toml", ".mise.toml", ".tool-versions")
# For each program: its name in one of _LISTS, and the files that hold only its version.
_PINS = {
    "node": ("node(?:js)?", (".node-version", ".nvmrc")),
    "python3": ("python", (".python-version",)),
    "python": ("python", (".python-version",)),
}


def ignored_pins(
    workspace: str, programs: Collection[str], toolchains: Toolchains, plugin: str
) -> Iterator[str]:
    """Yield a notice for each of a server's programs that a shim would not run in the workspace."""
    for program in sorted(programs):
        name = os.path.basename(program)
        if name not in _PINS or not (pin := _find_pin(workspace, name)):
            continue
        file, version = pin
        is_behind_shim = shutil.which(name, path=":".join(toolchains.path)) != program
        if is_behind_shim and toolchains.find(name) == program and not _has(version, program):
            cause = f"{plugin} runs on {program}, though {file} pins {version}"
            yield f"{cause}. {_remedy(name, version, toolchains, plugin)}"


def _find_pin(workspace: str, name: str) -> tuple[str, str] | None:
    """The file that pins a version of the program, and that version."""
    tool, own_files = _PINS[name]
    patterns = dict.fromkeys(_LISTS, rf"^{tool}[ \t=\"'\[]+{_VERSION}")
    patterns |= dict.fromkeys(own_files, f"^{_VERSION}")
    for file, pattern in patterns.items():
        with suppress(OSError):
            content = read_regular_file(f"{workspace}/{file}", MAX_FILE_BYTES)
            if found := re.search(pattern, content.decode("utf-8-sig", "replace"), re.MULTILINE):
                return f"{workspace}/{file}", found[1]
    return None


def _has(version: str, program: str) -> bool:
    """Whether the program lies in a folder that is named after the version, or a release of it."""
    return bool(re.search(rf"/(v|cpython-)?{re.escape(version)}[-./]", os.path.realpath(program)))


def _remedy(name: str, version: str, toolchains: Toolchains, plugin: str) -> str:
    for store in toolchains.stores:
        for program in matches(store, [f"*/bin/{name}", f"*/installation/bin/{name}"]):
            if _has(version, program):
                path = f"PATH={os.path.dirname(program)}:/usr/local/bin:/usr/bin:/bin"
                return f"To use that: {shlex.join(['plugsup', 'grant', plugin, '--env', path])}"
    return "That version is not installed"
