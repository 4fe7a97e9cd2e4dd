"""The programs that the user has installed, and which of them can be trusted.

A plugin chooses the command's name, and writes its own shebangs, symlinks and `pyvenv.cfg`. So a
program is "trusted", and may widen the child's view, only where the user put it: in a folder on our
PATH, or in the store of a version manager. It is never trusted in a "controlled" folder, which is
one that some plugin ships or can write.
"""

import functools
import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from subprocess import CompletedProcess, TimeoutExpired

from supervisor.launch import installations
from supervisor.launch.containment import enclosing_folder, is_within
from supervisor.launch.shims import (
    ANSWER_SECONDS,
    ShimResolver,
    UnresolvedShim,
    ask,
)
from supervisor.launch.values import RefusedError
from supervisor.launch.view import (
    FileView,
    matches,
    trace_symlinks,
    without_secrets,
)
from supervisor.layout import is_bundled
from supervisor.text import printable

# Our own Python, outside any venv: the shim needs only the standard library.
PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))

SHELLS = frozenset({"sh", "bash", "dash", "zsh"})


class Toolchains:
    """Finds the user's programs, and judges the folders in which they lie.

    `controlled` are the folders that plugins ship or can write. `path` is our PATH without them.
    `shared_prefixes` hold the user's own files too, so only single programs of them are shown.
    `private` are other folders that no child may see.
    """

    def __init__(
        self, environ: Mapping[str, str], controlled: Sequence[str], private: Sequence[str] = ()
    ) -> None:
        self._environ = environ
        self.controlled = frozenset(map(os.path.normpath, controlled))
        self.home = home = os.path.realpath(environ.get("HOME") or os.path.expanduser("~"))
        folders = dict.fromkeys(environ.get("PATH", os.defpath).split(":"))
        self._whole_path = list(filter(os.path.isabs, folders))
        self.path = [f for f in self._whole_path if not self.is_reached_through_controlled(f)]
        self.shared_prefixes = {
            os.path.realpath(prefix + suffix)
            for prefix in ("/", home, f"{home}/.local", f"{home}/.cargo")
            for suffix in ("", "/bin/..")
        }
        # The bundled plugins lie in the Python that plugsup is installed in, and are no secret.
        others = (folder for folder in self.controlled if not is_bundled(folder))
        self._off_limits = [home, *others, *map(os.path.realpath, private)]
        self.python_user_base = environ.get("PYTHONUSERBASE") or f"{home}/.local"
        self._own_environ = {**environ, "PATH": ":".join(self.path)}
        self._shims = ShimResolver(
            self._own_environ, home, self.is_reached_through_controlled, self.is_exposed
        )
        self._nix_closures: dict[str, list[str]] = {}
        self._latest_system: tuple[FileView | None, FileView] = None, FileView()

    def look_up(self, name: str, *, retry: bool = False) -> tuple[str, str | UnresolvedShim] | None:
        """The folder of our PATH that has a bare name, and the program that it means there."""
        for folder in self.path:
            found = shutil.which(os.path.join(folder, name))
            if program := found and self._shims.resolve(found, retry=retry):
                return folder, program
        return None

    def find(self, name: str) -> str | None:
        """The program that a bare name means on our PATH, looking through shims."""
        _, program = self.look_up(name) or (None, None)
        return program if isinstance(program, str) else None

    def require(self, name: str) -> str:
        """Like `find`, but raises RefusedError with the cause if there is no such program."""
        _, program = self.locate(name)
        return program

    def locate(self, name: str) -> tuple[str, str]:
        """Like `look_up`, but raises RefusedError with the cause if there is no such program."""
        folder, program = self.look_up(name, retry=True) or ("", None)
        if isinstance(program, UnresolvedShim):
            raise RefusedError(program.reason)
        if program is None:
            raise RefusedError(f"{name!r} is not installed. PATH searched: {':'.join(self.path)}")
        return folder, program

    def passed_over(self, name: str, folder: str) -> str | None:
        """A program of this name that comes before `folder` on our PATH, but is a plugin's."""
        earlier = self._whole_path[: self._whole_path.index(folder)]
        return shutil.which(name, path=":".join(f for f in earlier if f not in self.path))

    def query(self, argv: Sequence[str | bytes], timeout: float) -> CompletedProcess[bytes]:
        """Run a program of the user's, unconfined, to learn how it is set up.

        It runs in "/", so that no plugin's files, such as a .python-version, have a say.
        """
        return ask(argv, "/", self._own_environ, timeout)

    def is_controlled(self, real: str) -> bool:
        return enclosing_folder(real, self.controlled) is not None

    def is_reached_through_controlled(self, path: str) -> bool:
        """Whether a plugin controls the path's target, or any symlink on the way to it."""
        real, links = trace_symlinks(path)
        return any(map(self.is_controlled, [*links, real]))

    def is_exposed(self, path: str) -> bool:
        """Whether a plugin controls a path, the way to it, or anything inside it."""
        real, links = trace_symlinks(path)
        return self._holds_off_limits(real) or any(map(self.is_controlled, [*links, real]))

    def may_show(self, real: str) -> bool:
        """Whether a file or folder holds nothing private, and no plugin controls any of it."""
        return not (self.is_controlled(real) or self._holds_off_limits(real))

    def with_extras(self, system: FileView) -> FileView:
        """The system's view with the extras that may be shown. It is shared: do not change it."""
        known, view = self._latest_system
        if known != system:
            view = FileView(system.trees.copy(), system.links.copy(), self.controlled)
            self.add_extras(system.extras, view)
            self._latest_system = system.copy(), view
        return view

    def add_extras(self, paths: Iterable[str], view: FileView) -> None:
        """Add those of the paths that may be shown."""
        for real, links in map(trace_symlinks, paths):
            if self.may_show(real):
                view.add_traced(real, links)

    def add_layout(self, layout: installations.RuntimeLayout, prefix: str, view: FileView) -> None:
        """Add what a kind of installation needs, as extras. No file of a plugin's is read."""
        settings = [path for path in matches(prefix, layout.settings) if not self.is_exposed(path)]
        self.add_extras([*matches(prefix, layout.parts), *without_secrets(settings)], view)

    def is_trusted(self, program: str) -> bool:
        """Whether the user put the program where it is: on our PATH, or in a version store."""
        folder = os.path.realpath(os.path.dirname(program))
        is_on_path = folder in map(os.path.realpath, self.path)
        return (is_on_path and not self.is_controlled(folder)) or self.is_stored_version(folder)

    def is_stored_version(self, real: str) -> bool:
        """Whether a folder is the `bin` of a runtime that a version manager installed."""
        is_bin = os.path.basename(real) == "bin"
        return is_bin and self._in_store(real) and not self.is_controlled(real)

    def is_toolchain_link(self, link: str) -> bool:
        """Whether a symlink is part of a toolchain. The target of any other must stay private."""
        return self.is_trusted(link) or self._in_store(link)

    def add_own_python(self, view: FileView) -> None:
        """Add the Python that plugsup runs on, which every child starts as."""
        view.add(PYTHON)
        for prefix in {sys.base_prefix, sys.base_exec_prefix}:
            for libraries in {"lib", sys.platlibdir}:
                view.add(os.path.join(prefix, libraries))
        if homebrew := installations.homebrew_of(os.path.dirname(PYTHON)):
            self.add_layout(installations.HOMEBREW, homebrew, view)
        if package := installations.nix_package_of(PYTHON):
            self.add_nix_package(package, view)

    def add_nix_package(self, package: str, view: FileView) -> None:
        """Add a package and all that it refers to. The rest of a store has copies of projects."""
        if package not in self._nix_closures:
            self._nix_closures[package] = self._nix_closure(package)
        for path in self._nix_closures[package]:
            view.add(path)

    def browsers(self) -> dict[str, str]:
        """The real folders of the user's downloaded browsers, by their names in a HOME."""
        found = installations.downloaded_browsers(self._environ, self.home).items()
        return {name: os.path.realpath(path) for name, path in found if not self.is_exposed(path)}

    @functools.cached_property
    def homebrews(self) -> list[str]:
        """The prefix of each Homebrew that has a folder on our PATH."""
        prefixes = (installations.homebrew_of(os.path.realpath(folder)) for folder in self.path)
        return sorted(set(filter(None, prefixes)))

    def _nix_closure(self, package: str) -> list[str]:
        store = os.path.dirname(package)
        if not os.path.lexists(f"{os.path.dirname(store)}/var/nix"):
            return [store]  # Nix is not installed, so this is one closure, as in an image.
        nix = shutil.which("nix-store", path=":".join([*self.path, *installations.NIX_PROGRAMS]))
        if not nix or self.is_reached_through_controlled(nix):
            raise RefusedError(f"only nix-store knows what {package} needs. Put it on the PATH")
        try:
            answer = self.query([nix, "--query", "--requisites", package], ANSWER_SECONDS)
        except TimeoutExpired:
            raise RefusedError(f"nix-store gave no answer in {ANSWER_SECONDS} s") from None
        if answer.returncode:
            said = printable(os.fsdecode(answer.stderr.strip())[:200])
            raise RefusedError(f"nix-store cannot say what {package} needs: {said}")
        paths = os.fsdecode(answer.stdout).splitlines()
        # A package may be a symlink, to anywhere.
        return [path for path in paths if os.path.dirname(os.path.realpath(path)) == store]

    @functools.cached_property
    def stores(self) -> list[str]:
        """The folders in which version managers keep what they installed."""
        return installations.version_stores(self._environ, self.home)

    def _holds_off_limits(self, real: str) -> bool:
        return any(is_within(folder, real) for folder in self._off_limits)

    def _in_store(self, path: str) -> bool:
        return any(is_within(path, store) for store in self.stores)
