"""Find a command, and show a child its toolchain without the folders around it.

A plugin chooses the command's name, and writes its own shebangs, symlinks and `pyvenv.cfg`. So a
program is "trusted", and may widen the child's view, only where the user put it: in a folder on our
PATH, or in the store of pyenv, nvm or uv. It is never trusted in a "controlled" folder, which is
one that some plugin ships or can write.
"""

import codecs
import os
import re
import shutil
import stat
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from subprocess import DEVNULL, CompletedProcess, run

from supervisor.launch.containment import enclosing_folder, is_within
from supervisor.launch.values import RefusedError
from supervisor.launch.view import FileView, trace_symlinks

# Our own Python, outside any venv: the shim needs only the standard library.
PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))

SHELLS = frozenset({"sh", "bash", "dash", "zsh"})
# We cannot tell which programs a shell script calls, so it gets the usual runtimes.
RUNTIMES = ("node", "python3", "uv")
# Programs that run another one in the same folder.
COMPANIONS = {"uvx": "uv"}
MAX_INTERPRETERS = 4

_PYENV_SHIM = re.compile(rb'^exec "(/[^"\n]+/pyenv)" exec ', re.MULTILINE)
_VENV_HOME = re.compile(rb"^home\s*=\s*(/.*?)\s*$", re.MULTILINE)


class Toolchains:
    """The programs that the user has installed, and which of them can be trusted.

    `controlled` are the folders that plugins ship or can write. `path` is our PATH without them.
    `shared_prefixes` hold the user's own files too, so only single programs of them are shown.
    """

    def __init__(self, environ: Mapping[str, str], controlled: Sequence[str]) -> None:
        self._environ = environ
        self.controlled = frozenset(map(os.path.normpath, controlled))
        self._shim_targets: dict[str, str | None] = {}
        self.home = home = os.path.realpath(environ.get("HOME") or os.path.expanduser("~"))
        folders = dict.fromkeys(environ.get("PATH", os.defpath).split(":"))
        absolute = filter(os.path.isabs, folders)
        self.path = [f for f in absolute if not self.is_reached_through_controlled(f)]
        self.shared_prefixes = {
            os.path.realpath(prefix + suffix)
            for prefix in ("/", home, f"{home}/.local", f"{home}/.cargo")
            for suffix in ("", "/bin/..")
        }
        data = environ.get("XDG_DATA_HOME", f"{home}/.local/share")
        pyenv = environ.get("PYENV_ROOT", f"{home}/.pyenv") + "/versions"
        nvm = environ.get("NVM_DIR", f"{home}/.nvm") + "/versions/node"
        uv = environ.get("UV_PYTHON_INSTALL_DIR", f"{data}/uv/python")
        self._stores = [os.path.realpath(store) for store in (pyenv, nvm, uv)]

    def find(self, name: str) -> str | None:
        """The program that a bare name means on our PATH, looking through pyenv's shims."""
        for folder in self.path:
            program = shutil.which(os.path.join(folder, name))
            if program and os.path.basename(folder) == "shims":
                program = self._resolve_shim(program)
            if program:
                return program
        return None

    def require(self, name: str) -> str:
        """Like `find`, but raises RefusedError if the program is not installed."""
        if program := self.find(name):
            return program
        raise RefusedError(f"{name!r} is not installed. PATH searched: {':'.join(self.path)}")

    def query(self, argv: Sequence[str | bytes], timeout: float) -> CompletedProcess[bytes]:
        """Run a program of the user's, unconfined, to learn how it is set up.

        It runs in "/", so that no plugin's files, such as a .python-version, have a say.
        """
        env = {**self._environ, "PATH": ":".join(self.path)}
        return run(argv, cwd="/", env=env, stdin=DEVNULL, capture_output=True, timeout=timeout)

    def is_controlled(self, real: str) -> bool:
        return enclosing_folder(real, self.controlled) is not None

    def is_reached_through_controlled(self, path: str) -> bool:
        """Whether a plugin controls the path's target, or any symlink on the way to it."""
        real, links = trace_symlinks(path)
        return any(map(self.is_controlled, [*links, real]))

    def is_trusted(self, program: str) -> bool:
        """Whether the user put the program where it is: on our PATH, or in a version store."""
        folder = os.path.realpath(os.path.dirname(program))
        is_on_path = folder in map(os.path.realpath, self.path)
        is_in_store = os.path.basename(folder) == "bin" and self._in_store(folder)
        return (is_on_path or is_in_store) and not self.is_controlled(folder)

    def is_toolchain_link(self, link: str) -> bool:
        """Whether a symlink is part of a toolchain. The target of any other must stay private."""
        return self.is_trusted(link) or self._in_store(link)

    def _in_store(self, path: str) -> bool:
        return any(is_within(path, store) for store in self._stores)

    def _resolve_shim(self, shim: str) -> str | None:
        """The program that a shim of pyenv would run. Any other shim is returned as it is."""
        if shim not in self._shim_targets:
            program: str | None = shim
            if pyenv := _PYENV_SHIM.search(_read_head(shim)):
                answer = self.query([pyenv[1], "which", os.path.basename(shim)], timeout=30)
                program = os.fsdecode(answer.stdout.rstrip(b"\n")) or None
            self._shim_targets[shim] = program
        return self._shim_targets[shim]


class ViewBuilder:
    """Builds one command's `view` of the file system, and the folders for its PATH.

    It starts from the system's view, and "follows" a program: it adds the program's installation,
    then its interpreter's, and so on.
    """

    def __init__(self, toolchains: Toolchains, system: FileView) -> None:
        self.view = system.copy()
        self._toolchains = toolchains
        self._system = system
        self._search_path: list[str] = []
        self._followed: set[str] = set()

    @property
    def path(self) -> list[str]:
        system = [f for f in self._toolchains.path if self._system.shows(os.path.realpath(f))]
        return list(dict.fromkeys([*self._search_path, *system, "/usr/bin", "/bin"]))

    def follow_name(self, name: str, depth: int = 0) -> str:
        """Follow the program that a bare name means on our PATH, and return its path."""
        program = self._toolchains.require(name)
        folder = os.path.dirname(program)
        if not self._system.shows(os.path.realpath(folder)):
            self._search_path.append(folder)
        self.follow(program, trusted=True, depth=depth)
        return program

    def follow_chosen(self, program: str) -> str:
        """Follow a name or path that plugsup chose, and return the program's path.

        A program in a folder that plugins control still adds nothing to the view.
        """
        if "/" not in program:
            return self.follow_name(program)
        self.follow(program, trusted=True)
        return program

    def follow(self, program: str, *, trusted: bool, depth: int = 0) -> None:
        """Add a program's installation to the view if it is trusted, and follow its interpreter."""
        toolchains = self._toolchains
        real, links = trace_symlinks(program)
        if depth > MAX_INTERPRETERS or program in self._followed or not shutil.which(real):
            return
        self._followed.add(program)
        if trusted and not toolchains.is_reached_through_controlled(program):
            self.view.links |= links
            # A venv's python is a symlink, so its real path alone would miss the venv.
            self._add_venv(os.path.realpath(os.path.dirname(program)), depth)
            self._add_installation(real, depth)
        elif toolchains.is_trusted(real):
            for link in filter(toolchains.is_toolchain_link, links):
                self.view.links[link] = links[link]
            self._add_installation(real, depth)
        elif not (toolchains.is_controlled(real) or self._system.shows(real)):
            return
        name = os.path.basename(program)
        if name in COMPANIONS:
            companion = os.path.join(os.path.dirname(real), COMPANIONS[name])
            self.follow(companion, trusted=trusted, depth=depth + 1)
        if name in SHELLS:
            for runtime in filter(self._toolchains.find, RUNTIMES):
                self.follow_name(runtime, depth + 1)
        self._follow_shebang(real, depth + 1)

    def _follow_shebang(self, script: str, depth: int) -> None:
        line = _read_head(script).partition(b"\n")[0]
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

    def _add_installation(self, program: str, depth: int) -> None:
        folder = os.path.dirname(program)
        prefix = os.path.dirname(folder)
        if "/node_modules/" in program:
            self.view.add(program.partition("/node_modules/")[0] + "/node_modules")
        elif os.path.basename(folder) == "bin" and prefix not in self._toolchains.shared_prefixes:
            self.view.add_prefix(prefix)
            self._add_venv(folder, depth)
        self.view.add(program)

    def _add_venv(self, folder: str, depth: int) -> None:
        """If `folder` is the `bin` of a venv, add the venv and its base Python."""
        venv = os.path.dirname(folder)
        base = _VENV_HOME.search(_read_head(os.path.join(venv, "pyvenv.cfg")))
        if base and venv not in self._toolchains.shared_prefixes:
            self.view.add_prefix(venv)
            self.follow(os.path.join(os.fsdecode(base[1]), "python3"), trusted=True, depth=depth)


def _read_head(path: str) -> bytes:
    """The start of a regular file. Anything else gives nothing, and is not opened for reading."""
    with suppress(OSError), ExitStack() as fds:
        fd = os.open(path, os.O_PATH)
        fds.callback(os.close, fd)
        if stat.S_ISREG(os.fstat(fd).st_mode):
            with open(f"/proc/self/fd/{fd}", "rb") as file:
                return file.read(4096)
    return b""
