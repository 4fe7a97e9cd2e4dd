"""Find a command, and show a child its toolchain without the folders around it.

A plugin chooses the command's name, and writes its own shebangs, symlinks and `pyvenv.cfg`. So a
program is "trusted", and may widen the child's view, only where the user put it: in a folder on our
PATH, or in the store of a version manager. It is never trusted in a "controlled" folder, which is
one that some plugin ships or can write.
"""

import codecs
import functools
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from subprocess import CompletedProcess, TimeoutExpired

from supervisor.launch import installations
from supervisor.launch.containment import enclosing_folder, is_within, overlaps
from supervisor.launch.shims import (
    ANSWER_SECONDS,
    ShimResolver,
    UnresolvedShim,
    ask,
    node_of_volta_tool,
)
from supervisor.launch.values import RefusedError
from supervisor.launch.view import (
    PREFIX_PARTS,
    FileView,
    matches,
    read_head,
    trace_symlinks,
    without_secrets,
)
from supervisor.layout import is_bundled
from supervisor.text import printable

# Our own Python, outside any venv: the shim needs only the standard library.
PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))

SHELLS = frozenset({"sh", "bash", "dash", "zsh"})
# Any server may start these, and must then get the user's and not the system's.
RUNTIMES = ("node", "python3")
# We cannot tell which programs a shell script calls, so it gets the usual ones.
SCRIPT_RUNTIMES = (*RUNTIMES, "uv", "bun", "deno", "java", "ruby", "php", "dotnet")
# Programs that run another one in the same folder.
COMPANIONS = {"uvx": "uv"}
MAX_INTERPRETERS = 4

_OWN_FOLDER = os.path.dirname(os.path.realpath(__file__))
# Has a folder for each of RUNTIMES, with a script of that name that only says why it cannot run.
_UNRESOLVED = f"{_OWN_FOLDER}/unresolved"
# In a child's own site-packages, this has Python look in the user's afterwards.
_USER_PACKAGES = f"{_OWN_FOLDER}/plugsup_user_packages.pth"
_VENV_HOME = re.compile(rb"^home\s*=\s*(/.*?)\s*$", re.MULTILINE)
_PYTHON_NAME = re.compile(r"python[\d.]*t?")


class Toolchains:
    """The programs that the user has installed, and which of them can be trusted.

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


class ViewBuilder:
    """Builds one command's `view` of the file system, its PATH, and its toolchain's variables.

    It starts from the system's view, and "follows" a program: it adds the program's installation,
    then its interpreter's, and so on.
    """

    def __init__(self, toolchains: Toolchains, system: FileView) -> None:
        self._toolchains = toolchains
        self._system = toolchains.with_extras(system)
        self.view = self._system.copy()
        # What the user should be told of this view.
        self.notices: list[str] = []
        # The names in the child's HOME that are to lead to parts of the view.
        self.home_links: dict[str, str] = {}
        self._preferred: list[str] = []
        # The folders of followed programs, each with the folder of our PATH that led to it.
        self._found_through: dict[str, str] = {}
        self.followed: set[str] = set()
        # The variables by which the followed programs find their packages.
        self.env: dict[str, str] = {}

    @property
    def path(self) -> list[str]:
        """The folders that the child can see, in the order of our own PATH."""
        folders = self._preferred.copy()
        for ours in self._toolchains.path:
            folders += self._found_in(ours)
            if self.view.shows(real := os.path.realpath(ours)):
                folders.append(ours if self._system.shows(real) else real)
        return list(dict.fromkeys([*folders, "/usr/bin", "/bin"]))

    def rest_of_path(self, granted: Sequence[str], *, hides_folders: bool) -> list[str]:
        """The real folders of our PATH that go last on the child's, so that a grant is enough.

        If hidden programs are absent, that is all of them, and `plugsup why` sees the child look
        there. Otherwise it would find programs that it cannot run, so only granted ones count.
        """
        folders = map(os.path.realpath, self._toolchains.path)
        hidden = [folder for folder in folders if not self.view.shows(folder)]
        if hides_folders:
            return hidden
        return [folder for folder in hidden if any(overlaps(folder, path) for path in granted)]

    def variables(self, child_home: str) -> dict[str, str]:
        return self.env

    def prefer(self, search_path: str) -> None:
        """Look first in those folders of a server's own PATH that are versions in a store."""
        toolchains = self._toolchains
        for folder in filter(os.path.isabs, search_path.split(":")):
            if ".." in folder.split("/"):
                continue  # It could pass through a folder that the plugin then makes a symlink.
            real, links = trace_symlinks(folder)
            if toolchains.is_stored_version(real) and all(map(toolchains.is_toolchain_link, links)):
                if search_path.startswith(f"{folder}:") and not os.path.isdir(real):
                    message = f"its PATH starts with {folder}, which is gone"
                    raise RefusedError(f"{message}. Install that version, or add the server again")
                self._preferred.append(folder)

    def adapt_path(self, search_path: str) -> str:
        """A server's own PATH, with what each folder of shims stands for put before that folder."""
        folders = []
        for folder in search_path.split(":"):
            folders += [found for found in self._found_in(folder) if found != folder]
            folders.append(folder)
        return ":".join(folders)

    def follow_name(self, name: str, depth: int = 0) -> str:
        """Follow the program that a bare name means on our PATH, and return its path."""
        through, program = None, self._find_preferred(name)
        if not program:
            through, program = self._toolchains.locate(name)
            if other := self._toolchains.passed_over(name, through):
                self.notices.append(f"{program} runs in place of {other}, which a plugin controls")
        self._follow_found(through, program, depth)
        return program

    def add_subprocesses(self) -> None:
        """Add what any server may start later on: the user's runtimes and downloaded browsers."""
        self._follow_runtimes(RUNTIMES, depth=0)
        browsers = self._toolchains.browsers()
        self._toolchains.add_extras(browsers.values(), self.view)
        self.home_links |= browsers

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
        if depth > MAX_INTERPRETERS or program in self.followed or not shutil.which(real):
            return
        self.followed.add(program)
        if trusted and not any(map(toolchains.is_controlled, [*links, real])):
            self.view.links |= links
            # A venv's python is a symlink, so its real path alone would miss the venv.
            self._add_venv(os.path.realpath(os.path.dirname(program)), depth)
            self._add_installation(real, depth)
        elif toolchains.is_trusted(real):
            for link in filter(toolchains.is_toolchain_link, links):
                self.view.links[link] = links[link]
            self._add_installation(real, depth)
        elif not (toolchains.is_controlled(real) or self.view.shows(real)):
            return
        name = os.path.basename(program)
        if _PYTHON_NAME.fullmatch(name):
            self._add_user_packages(program, real)
        if name in COMPANIONS:
            companion = os.path.join(os.path.dirname(real), COMPANIONS[name])
            self.follow(companion, trusted=trusted, depth=depth + 1)
        if name in SHELLS:
            self._follow_runtimes(SCRIPT_RUNTIMES, depth + 1)
        self._follow_shebang(real, depth + 1)

    def _follow_runtimes(self, names: Sequence[str], depth: int) -> None:
        """Follow those of `names` that the user has, and add all of Homebrew.

        If one of RUNTIMES is a shim that stands for no program, a script that says so takes its
        place. The command may never start it, but must not get the system's instead.
        """
        self._add_homebrews(self._toolchains.homebrews)
        for program in ("/bin/sh", "/usr/bin/env"):  # On NixOS these are links into the store.
            if not self.view.shows(real := os.path.realpath(program)):
                self.follow(program, trusted=True, depth=depth)
                self._preferred.append(os.path.dirname(real))
        for name in names:
            with self._as_extra(name):
                self._follow_runtime(name, depth)

    def _follow_runtime(self, name: str, depth: int) -> None:
        folder, found = self._toolchains.look_up(name) or ("", None)
        if self._find_preferred(name):
            self.follow_name(name, depth)
        elif isinstance(found, str):
            self._follow_found(folder, found, depth)
        elif isinstance(found, UnresolvedShim) and name in RUNTIMES:
            self.view.add(f"{_UNRESOLVED}/{name}")
            self._found_through[f"{_UNRESOLVED}/{name}"] = folder
            self.env[f"PLUGSUP_NO_{name.upper()}"] = found.reason

    @contextmanager
    def _as_extra(self, name: str) -> Iterator[None]:
        """Undo the following of a program if it is refused, or needs what may not be shown."""
        # All that following may change is in lists, sets, dicts and views.
        before = {key: value.copy() for key, value in vars(self).items() if key != "_toolchains"}
        trees = set(self.view.trees)
        try:
            yield
            for tree in set(self.view.trees) - trees:
                if not self._toolchains.may_show(tree):
                    raise RefusedError(f"{tree} holds private files, or a plugin can write in it")
        except RefusedError as error:
            vars(self).update(before)
            self.notices.append(f"servers do not get your {name} for their subprocesses: {error}")

    def _found_in(self, folder: str) -> list[str]:
        return [found for found, through in self._found_through.items() if through == folder]

    def _find_preferred(self, name: str) -> str | None:
        return shutil.which(name, path=":".join(self._preferred)) if self._preferred else None

    def _follow_found(self, through: str | None, program: str, depth: int) -> None:
        """Follow a program. Its folder takes the place in PATH `through` which it was found."""
        folder = os.path.dirname(program)
        if through and folder in self._toolchains.path:
            self._found_through.setdefault(folder, folder)
        elif through and not self._system.shows(os.path.realpath(folder)):
            self._found_through.setdefault(folder, through)
        if node := node_of_volta_tool(program):
            self._preferred.append(os.path.dirname(node))
        self.follow(program, trusted=True, depth=depth)

    def _follow_shebang(self, script: str, depth: int) -> None:
        line = read_head(script).partition(b"\n")[0]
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
        toolchains, folder = self._toolchains, os.path.dirname(program)
        is_in_bin = os.path.basename(folder) == "bin"
        prefix = os.path.dirname(folder) if is_in_bin else folder
        if package := installations.nix_package_of(program):
            toolchains.add_nix_package(package, self.view)
        elif "/node_modules/" in program:
            self.view.add(program.partition("/node_modules/")[0] + "/node_modules")
        elif prefix not in toolchains.shared_prefixes and not self._system.shows(program):
            if is_in_bin:
                self.view.add_prefix(prefix)
                self._add_venv(folder, depth)
            if environment := installations.conda_environment_of(program):
                toolchains.add_extras(matches(environment, PREFIX_PARTS), self.view)
            self._add_layouts(prefix, depth)
            # Whatever was built where Homebrew is, such as pyenv's Python, may load its libraries.
            self._add_homebrews([*toolchains.homebrews, installations.homebrew_of(folder)])
        self.view.add(program)

    def _add_layouts(self, prefix: str, depth: int) -> None:
        for layout in installations.LAYOUTS:
            if matches(prefix, [layout.marker]):
                self._toolchains.add_layout(layout, prefix, self.view)
                if layout.variable:
                    name, template = layout.variable
                    self.env.setdefault(name, template.format(prefix))
                if layout.runtime:
                    self._follow_runtimes([layout.runtime], depth + 1)

    def _add_homebrews(self, prefixes: Sequence[str | None]) -> None:
        for prefix in filter(None, prefixes):
            is_shown = self.view.shows(f"{prefix}/Cellar")
            if not is_shown and prefix not in self._toolchains.shared_prefixes:
                self._toolchains.add_layout(installations.HOMEBREW, prefix, self.view)

    def _add_user_packages(self, python: str, real: str) -> None:
        """Add what `pip install --user` installed for a Python, unless that is a venv's."""
        if os.path.exists(f"{os.path.dirname(os.path.dirname(python))}/pyvenv.cfg"):
            return
        base = self._toolchains.python_user_base
        if folders := installations.user_site_packages(base, real):
            self._toolchains.add_extras([*folders, _USER_PACKAGES], self.view)
            # Not PYTHONUSERBASE, with which the child could install no packages of its own.
            self.env["PLUGSUP_USER_BASE"] = base
            # For every version, since a plugin's servers share their HOME.
            for folder in installations.user_site_packages(base):
                site = os.path.relpath(folder, base)
                self.home_links[f".local/{site}/plugsup_user_packages.pth"] = _USER_PACKAGES

    def _add_venv(self, folder: str, depth: int) -> None:
        """If `folder` is the `bin` of a venv, add the venv and its base Python."""
        venv = os.path.dirname(folder)
        base = _VENV_HOME.search(read_head(os.path.join(venv, "pyvenv.cfg")))
        if base and venv not in self._toolchains.shared_prefixes:
            self.view.add_prefix(venv)
            self.follow(os.path.join(os.fsdecode(base[1]), "python3"), trusted=True, depth=depth)
