"""Show a child its command's toolchain, without the folders around it.

toolchain.py says which programs are "trusted", and which folders are "controlled".
"""

import codecs
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from supervisor.launch import installations
from supervisor.launch.containment import overlaps
from supervisor.launch.shims import (
    UnresolvedShim,
    node_of_volta_tool,
)
from supervisor.launch.toolchain import SHELLS, Toolchains
from supervisor.launch.values import RefusedError
from supervisor.launch.view import (
    PREFIX_PARTS,
    FileView,
    matches,
    read_head,
    trace_symlinks,
)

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
