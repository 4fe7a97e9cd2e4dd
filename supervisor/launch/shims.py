"""Find the program behind a version manager's shim, such as mise's `node`.

A shim cannot work in a sandbox, which has neither the manager's settings nor the user's HOME. So
the manager is asked beforehand, unconfined, which program it would run. It is asked in the user's
home, and never while a plugin controls a file that it reads there: such a file can name any
program, and some are scripts.
"""

import glob
import json
import os
import re
import shlex
import shutil
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from subprocess import DEVNULL, CompletedProcess, TimeoutExpired, run

from msgspec import Struct

from supervisor.launch.view import changed_at, read_head
from supervisor.text import printable

ANSWER_SECONDS = 30

# The last line of a shim of asdf, pyenv, rbenv, nodenv, jenv and their like.
_EXEC_LINE = re.compile(rb'^exec "?((?:/[^"\n]*/)?(?:asdf|\w+env))"? exec ', re.MULTILINE)
_ROOT_LINE = re.compile(rb'^export (\w+_ROOT)="(/[^"\n]*)"$', re.MULTILINE)

# What each manager reads in the user's home.
_VERSION_FILES = (".tool-versions", ".nvmrc", ".*-version")
_HOME_FILES = {
    "mise": (*_VERSION_FILES, "mise", "mise*.toml", ".mise", ".mise*.toml", ".config/mise"),
    "asdf": (*_VERSION_FILES, ".asdfrc"),
    "volta": ("package.json", "node_modules"),
    "rustup": ("rust-toolchain*", ".rustup"),
}
# What they read beside their folder of shims.
_OWN_FILES = ("plugins", "libexec", "*env.d", "version", "hooks.json", "tools/user")


class UnresolvedShim(Struct, frozen=True):
    """A shim that stands for no program. `reason` has the cause and the remedy."""

    reason: str


class _VersionManager(Struct, frozen=True):
    """The program that made a shim. `variables` are those that the shim would set for it."""

    name: str
    program: str
    variables: Mapping[str, str] = {}


class ShimResolver:
    """Resolves shims, and remembers each answer until the manager's settings change.

    `environ` is for the managers. `is_exposed` says whether a plugin controls any part of a path.
    """

    def __init__(
        self, environ: Mapping[str, str], home: str, is_exposed: Callable[[str], bool]
    ) -> None:
        self._environ, self._home, self._is_exposed = environ, home, is_exposed
        self._path = environ["PATH"].split(":")
        self._answers: dict[str, tuple[list[int | None], str | UnresolvedShim | None]] = {}
        self._asking = threading.Lock()

    def resolve(self, shim: str, *, retry: bool = False) -> str | UnresolvedShim | None:
        """The program that `shim` would run. Anything that is no shim is returned as it is.

        None means that the shim passes on to the next program of its name on PATH. With `retry`,
        a shim that stood for no program is tried again.
        """
        if os.path.basename(shim) != "snap" and os.path.realpath(shim).endswith("/bin/snap"):
            remedy = "Install it in another way, ahead of the snap on the PATH"
            return UnresolvedShim(f"{shim} is a snap, which cannot start in a sandbox. {remedy}")
        manager = self._manager_of(shim)
        if manager is None:
            return shim
        settings = self._settings(manager, shim)
        if exposed := next(filter(self._is_exposed, [shim, manager.program, *settings]), None):
            cause = f"a plugin controls {exposed}, which tells {manager.name} what {shim} runs"
            return UnresolvedShim(f"{cause}. Revoke that grant, or move that plugin")
        stamps = [changed_at(path) for path in (os.path.dirname(shim), *settings)]
        with self._asking:
            known_stamps, answer = self._answers.get(shim, (None, None))
            is_gone = isinstance(answer, str) and not os.path.exists(answer)
            if stamps != known_stamps or is_gone or (retry and isinstance(answer, UnresolvedShim)):
                answer = self._ask(manager, shim)
                self._answers[shim] = stamps, answer
        return answer

    def _manager_of(self, shim: str) -> _VersionManager | None:
        folder, name = os.path.split(shim)
        real = os.path.realpath(shim)
        target = os.path.basename(real)
        if target == "volta-shim":
            return _VersionManager("volta", real.removesuffix("-shim"))
        if target in ("mise", "rustup") and name != target:
            return _VersionManager(target, real)
        if os.path.basename(folder) != "shims":
            return None
        script = read_head(shim)
        if not (line := _EXEC_LINE.search(script)):
            return None
        program = os.fsdecode(line[1])
        roots = {os.fsdecode(key): os.fsdecode(root) for key, root in _ROOT_LINE.findall(script)}
        found = shutil.which(program, path=self._environ["PATH"])
        return _VersionManager(os.path.basename(program), found or program, roots)

    def _settings(self, manager: _VersionManager, shim: str) -> list[str]:
        """The files and folders that have a say in what a shim runs."""
        places = [
            (self._home, _HOME_FILES.get(manager.name, (".*-version",))),
            (os.path.dirname(os.path.dirname(shim)), _OWN_FILES),
        ]
        if manager.name == "mise":
            config = self._environ.get("XDG_CONFIG_HOME") or f"{self._home}/.config"
            places.append((config, ("mise", "mise/*.toml", "mise*.toml")))
        is_setting = re.compile(
            rf"{re.escape(manager.name.upper())}_\w*(_FILE|CONFIG_DIR)"
        ).fullmatch
        paths = [value for key, value in self._environ.items() if value and is_setting(key)]
        for folder, patterns in places:
            for pattern in patterns:
                # A plain name counts even if it is absent: a plugin might create it at any time.
                names = glob.glob(pattern, root_dir=folder) if "*" in pattern else [pattern]
                paths += [f"{folder}/{name}" for name in sorted(names)]
        return paths

    def _ask(self, manager: _VersionManager, shim: str) -> str | UnresolvedShim | None:
        name = os.path.basename(shim)
        try:
            answer = self._run(manager, "which", name)
            if answer.returncode and manager.name == "mise" and self._mise_passes_on(manager, name):
                return None
        except (OSError, TimeoutExpired) as error:
            problem = getattr(error, "strerror", None) or f"no answer in {ANSWER_SECONDS} s"
            cause = f"{shim} is a shim of {manager.name}, which cannot be run: {problem}"
            return UnresolvedShim(f"{cause}. Mend {manager.name}, and put it on plugsup's PATH")
        program = os.fsdecode(answer.stdout.rstrip(b"\n").rpartition(b"\n")[2])
        if answer.returncode or not os.path.isabs(program) or not shutil.which(program):
            said = os.fsdecode(answer.stderr.strip() or answer.stdout.strip()).partition("\n")[0]
            return _names_no_program(manager, shim, said or "no answer")
        if manager.name == "asdf" and program.endswith("/plugins/nodejs/shims/npm"):
            # That script only runs the npm beside node, and then asdf itself.
            node = self._ask(manager, f"{os.path.dirname(shim)}/node")
            return f"{os.path.dirname(node)}/npm" if isinstance(node, str) else node
        if manager.name == "volta" and _volta_lacks_node(shim, program):
            return _names_no_program(manager, shim, "its default Node is not installed")
        is_shim = self._manager_of(program) is not None
        if is_shim and program != shim and os.path.dirname(program) in self._path:
            return None  # Its "system" version is another manager's shim.
        if is_shim or self._is_exposed(program):
            return _names_no_program(manager, shim, f"it names {program}")
        return program

    def _run(self, manager: _VersionManager, *arguments: str) -> CompletedProcess[bytes]:
        env = {**self._environ, **manager.variables, "MISE_OFFLINE": "1", "PWD": self._home}
        if manager.name.endswith("env"):
            env.pop(f"{manager.name.upper()}_DIR", None)  # It would stand in for the cwd.
        return run(
            [manager.program, *arguments],
            cwd=self._home if os.path.isdir(self._home) else "/",
            env=env,
            stdin=DEVNULL,
            capture_output=True,
            timeout=ANSWER_SECONDS,
        )

    def _mise_passes_on(self, mise: _VersionManager, name: str) -> bool:
        """Whether the user chose no version for `name`, as opposed to one that is not installed."""
        listing = self._run(mise, "ls", "--current", "--missing", "--json")
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            for tool, versions in json.loads(listing.stdout).items():
                installs = os.path.dirname(versions[0]["install_path"])
                patterns = (f"*/{glob.escape(name)}", f"*/*/{glob.escape(name)}")
                if tool == name or any(glob.glob(one, root_dir=installs) for one in patterns):
                    return False
            return not listing.returncode
        return False


def _names_no_program(manager: _VersionManager, shim: str, said: str) -> UnresolvedShim:
    check = shlex.join([manager.name, "which", os.path.basename(shim)])
    return UnresolvedShim(
        f"{shim} is a shim, and {manager.name} has no program for it ({printable(said[:200])}). "
        f"Install a version and make it your default, so that this works: cd ~ && {check}"
    )


def _volta_lacks_node(shim: str, answer: str) -> bool:
    """Whether Volta has a default Node but names the system's, as it does if a download fails."""
    volta_home = os.path.dirname(os.path.dirname(shim))
    has_default = b'"runtime"' in read_head(f"{volta_home}/tools/user/platform.json")
    is_of_node = os.path.basename(shim) in ("node", "npm", "npx")
    return has_default and is_of_node and "/tools/image/" not in answer


def node_of_volta_tool(program: str) -> str | None:
    """The Node that Volta installed a tool with, and goes on running it with."""
    tools, is_in_volta, _ = program.partition("/image/packages/")
    if is_in_volta:
        record = read_head(f"{tools}/user/bins/{os.path.basename(program)}.json")
        if version := re.search(rb'"node"\s*:\s*"(\d[\w.-]*)"', record):
            return shutil.which(f"{tools}/image/node/{version[1].decode()}/bin/node")
    return None
