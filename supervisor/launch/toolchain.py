"""Find a command, and show a child its toolchain without the folders around it.

A plugin chooses the command's name, and writes its own shebangs, symlinks and `pyvenv.cfg`. So
a program is *trusted*, and may widen the view, only where the user put it: in a folder on our
PATH, or in a version manager's store, and never in a folder that a plugin controls.
"""

import codecs
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Mapping, Sequence

from supervisor.launch.containment import enclosing_folder, is_within
from supervisor.launch.values import RefusedError
from supervisor.launch.view import FileView, trace_symlinks

SHELLS = frozenset({"sh", "bash", "dash", "zsh"})
# What a shell script calls cannot be read off it, so it gets the usual runtimes.
RUNTIMES = ("node", "python3", "uv")
SIBLINGS = {"uvx": "uv"}
MAX_INTERPRETERS = 4

_PYENV_SHIM = re.compile(rb'^exec "(/[^"\n]+/pyenv)" exec ', re.MULTILINE)
_VENV_HOME = re.compile(rb"^home\s*=\s*(/.*?)\s*$", re.MULTILINE)


class Toolchains:
    """What the user has installed. `controlled` are the folders that plugins ship or write."""

    def __init__(self, environ: Mapping[str, str], controlled: Sequence[str]) -> None:
        self._environ = environ
        self._controlled = frozenset(map(os.path.normpath, controlled))
        self._behind_shims: dict[str, str | None] = {}
        self.home = os.path.realpath(environ.get("HOME") or os.path.expanduser("~"))
        self.path = [
            folder
            for folder in dict.fromkeys(environ.get("PATH", os.defpath).split(":"))
            if folder.startswith("/") and not self.is_reached_through_controlled(folder)
        ]
        home = self.home
        # Their `bin` holds programs of all kinds, beside the user's own files.
        self.crowded = {
            os.path.realpath(prefix + way)
            for prefix in ("/", home, f"{home}/.local", f"{home}/.cargo")
            for way in ("", "/bin/..")
        }
        data = environ.get("XDG_DATA_HOME", f"{home}/.local/share")
        self._stores = [
            os.path.realpath(store)
            for store in (
                environ.get("PYENV_ROOT", f"{home}/.pyenv") + "/versions",
                environ.get("NVM_DIR", f"{home}/.nvm") + "/versions/node",
                environ.get("UV_PYTHON_INSTALL_DIR", f"{data}/uv/python"),
            )
        ]

    def find(self, name: str) -> str | None:
        """The program that a bare name means on our PATH, looking through pyenv's shims."""
        for folder in self.path:
            found = shutil.which(os.path.join(folder, name))
            if found and os.path.basename(folder) == "shims":
                found = self._behind_shim(found)
            if found:
                return found
        return None

    def require(self, name: str) -> str:
        if found := self.find(name):
            return found
        raise RefusedError(f"{name!r} is not installed. PATH searched: {':'.join(self.path)}")

    def is_controlled(self, real: str) -> bool:
        return enclosing_folder(real, self._controlled) is not None

    def is_reached_through_controlled(self, path: str) -> bool:
        real, links = trace_symlinks(path)
        return any(map(self.is_controlled, [*links, real]))

    def is_trusted(self, program: str) -> bool:
        folder = os.path.realpath(os.path.dirname(program))
        return not self.is_controlled(folder) and (
            folder in map(os.path.realpath, self.path)
            or (os.path.basename(folder) == "bin" and self._in_store(folder))
        )

    def is_installed(self, link: str) -> bool:
        """Whether a symlink is part of a toolchain. Where any other leads is private."""
        return self.is_trusted(link) or self._in_store(link)

    def _in_store(self, path: str) -> bool:
        return any(is_within(path, store) for store in self._stores)

    def _behind_shim(self, shim: str) -> str | None:
        if shim not in self._behind_shims:
            found: str | None = shim
            if pyenv := _PYENV_SHIM.search(_head(shim)):
                # From "/", so that no plugin's .python-version has a say.
                answer = subprocess.run(
                    [pyenv[1], "which", os.path.basename(shim)],
                    cwd="/",
                    env={**self._environ, "PATH": ":".join(self.path)},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=30,
                )
                found = os.fsdecode(answer.stdout.rstrip(b"\n")) or None
            self._behind_shims[shim] = found
        return self._behind_shims[shim]


class ViewBuilder:
    """Widens a view by what one command needs, and collects the folders for its PATH."""

    def __init__(self, toolchains: Toolchains, system: FileView) -> None:
        self.view = system.copy()
        self._toolchains = toolchains
        self._system = system
        self._folders: list[str] = []
        self._followed: set[str] = set()

    @property
    def path(self) -> list[str]:
        system = [f for f in self._toolchains.path if self._system.shows(os.path.realpath(f))]
        return list(dict.fromkeys([*self._folders, *system, "/usr/bin", "/bin"]))

    def follow_name(self, name: str, depth: int = 0) -> str:
        program = self._toolchains.require(name)
        folder = os.path.dirname(program)
        if not self._system.shows(os.path.realpath(folder)):
            self._folders.append(folder)
        self.follow(program, trusted=True, depth=depth)
        return program

    def follow(self, program: str, *, trusted: bool, depth: int = 0) -> None:
        """Add a program's installation if it is trusted, and then its interpreter's."""
        toolchains = self._toolchains
        real, links = trace_symlinks(program)
        if depth > MAX_INTERPRETERS or program in self._followed or not shutil.which(real):
            return
        self._followed.add(program)
        if trusted and not toolchains.is_reached_through_controlled(program):
            self.view.links |= links
            # A venv's python is a symlink, so its real path alone would miss the venv.
            self._install_venv(os.path.realpath(os.path.dirname(program)), depth)
            self._install(real, depth)
        elif toolchains.is_trusted(real):
            self.view.links |= {k: v for k, v in links.items() if toolchains.is_installed(k)}
            self._install(real, depth)
        elif not (toolchains.is_controlled(real) or self._system.shows(real)):
            return
        name = os.path.basename(program)
        if name in SIBLINGS:
            sibling = os.path.join(os.path.dirname(real), SIBLINGS[name])
            self.follow(sibling, trusted=trusted, depth=depth + 1)
        if name in SHELLS:
            for runtime in filter(self._toolchains.find, RUNTIMES):
                self.follow_name(runtime, depth + 1)
        self._follow_shebang(real, depth + 1)

    def _follow_shebang(self, script: str, depth: int) -> None:
        line = _head(script).partition(b"\n")[0]
        words = [os.fsdecode(word) for word in line[2:].split()]
        if line.startswith(codecs.BOM_UTF8 + b"#!"):
            raise RefusedError(f"{script} starts with a BOM, which hides its #! line. Remove it")
        if not line.startswith(b"#!") or not words or b"\0" in line:
            return
        if line.endswith(b"\r"):
            raise RefusedError(f"{script} has CRLF line ends, which break its #! line. Use LF")
        interpreter = words[0]
        if os.path.basename(interpreter) == "env":
            interpreter = next((w for w in words[1:] if w[0] != "-" and "=" not in w), "")
            if interpreter and "/" not in interpreter:
                self.follow_name(interpreter, depth)
        if interpreter.startswith("/") and ".." not in interpreter.split("/"):
            # A venv's scripts name the interpreter that stands beside them.
            beside = os.path.realpath(os.path.dirname(interpreter)) == os.path.dirname(script)
            trusted = beside or self._toolchains.is_trusted(interpreter)
            self.follow(interpreter, trusted=trusted, depth=depth)

    def _install(self, program: str, depth: int) -> None:
        folder = os.path.dirname(program)
        prefix = os.path.dirname(folder)
        if "/node_modules/" in program:
            self.view.add(program.partition("/node_modules/")[0] + "/node_modules")
        elif os.path.basename(folder) == "bin" and prefix not in self._toolchains.crowded:
            self.view.add_prefix(prefix)
            self._install_venv(folder, depth)
        self.view.add(program)

    def _install_venv(self, folder: str, depth: int) -> None:
        venv = os.path.dirname(folder)
        base = _VENV_HOME.search(_head(os.path.join(venv, "pyvenv.cfg")))
        if base and venv not in self._toolchains.crowded:
            self.view.add_prefix(venv)
            self.follow(os.path.join(os.fsdecode(base[1]), "python3"), trusted=True, depth=depth)


def _head(path: str) -> bytes:
    """The start of a regular file; nothing of anything else, which is not even opened to read."""
    try:
        handle = os.open(path, os.O_PATH)
    except OSError:
        return b""
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            return b""
        with open(f"/proc/self/fd/{handle}", "rb") as file:
            return file.read(4096)
    except OSError:
        return b""
    finally:
        os.close(handle)
