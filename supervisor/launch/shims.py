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
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE, CompletedProcess, Popen, TimeoutExpired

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
_OWN_FILES = (
    *("plugins", "plugins/*", "libexec", "lib/commands", "lib/*.bash", "*env.d"),
    *("version", "hooks.json", "tools/user"),
)
_MISE_CONFIG = ("mise", "mise/*.toml", "mise/conf.d/*", "mise*.toml")
# The variables with which a manager is asked.
_SAFEGUARDS = {
    # Nothing is downloaded.
    "MISE_OFFLINE": "1",
    "RUSTUP_AUTO_INSTALL": "0",
    # The user's settings may run a project's script, which a plugin can write. So may it ~/.cache.
    "MISE_NO_ENV": "1",
    "MISE_NO_HOOKS": "1",
    "MISE_CACHE_DIR": "/dev/null/none",
}


class UnresolvedShim(Struct, frozen=True):
    """A shim that stands for no program. `reason` has the cause and the remedy."""

    reason: str


class _VersionManager(Struct, frozen=True):
    """The program that made a shim. `variables` are those that the shim would set for it."""

    name: str
    program: str
    variables: Mapping[str, str] = {}


class _Answer(Struct, frozen=True):
    """What a manager said of a shim, and when. `stamps` say when its settings had last changed."""

    program: str | UnresolvedShim | None
    stamps: list[int | None]
    given_at: float


class ShimResolver:
    """Resolves shims, and remembers each answer until the manager's settings change.

    `environ` is for the managers. `is_controlled` says whether a plugin controls a path or the way
    to it, and `is_exposed` whether it controls either of those or anything inside.
    """

    def __init__(
        self,
        environ: Mapping[str, str],
        home: str,
        is_controlled: Callable[[str], bool],
        is_exposed: Callable[[str], bool],
    ) -> None:
        self._environ, self._home = environ, home
        self._is_controlled, self._is_exposed = is_controlled, is_exposed
        self._path = environ["PATH"].split(":")
        self._answers: dict[str, _Answer] = {}
        self._asking = threading.Lock()

    def resolve(self, shim: str, *, retry: bool = False) -> str | UnresolvedShim | None:
        """The program that `shim` would run. Anything that is no shim is returned as it is.

        None means that the shim passes on to the next program of its name on PATH. With `retry`,
        a shim that stood for no program is tried again.
        """
        real = os.path.realpath(shim)
        if os.path.basename(shim) != "snap" and real.endswith("/bin/snap"):
            remedy = "Install it in another way, ahead of the snap on the PATH"
            return UnresolvedShim(f"{shim} is a snap, which cannot start in a sandbox. {remedy}")
        manager = self._manager_of(shim, real)
        if manager is None:
            return shim
        settings = self._settings(manager, shim)
        stamps = [changed_at(path) for path in (os.path.dirname(shim), *settings)]
        needed_at = time.monotonic()
        with self._asking:
            answer = self._answers.get(shim)
            # Launches that waited for a hung manager do not each ask it again.
            may_retry = retry and answer is not None and answer.given_at < needed_at
            if not answer or answer.stamps != stamps or _is_stale(answer.program, may_retry):
                program = self._refuse_steered(manager, shim, settings) or self._ask(manager, shim)
                answer = _Answer(program, stamps, time.monotonic())
                self._answers[shim] = answer
        return answer.program

    def _manager_of(self, shim: str, real: str) -> _VersionManager | None:
        folder, name = os.path.split(shim)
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
            places += [(config, _MISE_CONFIG), ("/etc", _MISE_CONFIG)]
        setting = re.compile(rf"{re.escape(manager.name.upper())}_\w*(_FILE|CONFIG_DIR)")
        paths = [value for key, value in self._environ.items() if value and setting.fullmatch(key)]
        for folder, patterns in places:
            for pattern in patterns:
                # A plain name counts even if it is absent: a plugin might create it at any time.
                names = glob.glob(pattern, root_dir=folder) if "*" in pattern else [pattern]
                paths += [f"{folder}/{name}" for name in sorted(names)]
        return paths

    def _refuse_steered(
        self, manager: _VersionManager, shim: str, settings: list[str]
    ) -> UnresolvedShim | None:
        for exposed in filter(self._is_exposed, [shim, manager.program, *settings]):
            cause = f"a plugin controls {exposed}, which tells {manager.name} what {shim} runs"
            return UnresolvedShim(f"{cause}. Revoke that grant, or move that plugin")
        return None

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
        is_shim = self._manager_of(program, os.path.realpath(program)) is not None
        if is_shim and program != shim and os.path.dirname(program) in self._path:
            return None  # Its "system" version is another manager's shim.
        if is_shim or self._is_exposed(program):
            return _names_no_program(manager, shim, f"it names {program}")
        return program

    def _run(self, manager: _VersionManager, *arguments: str) -> CompletedProcess[bytes]:
        env = {key: value for key, value in self._environ.items() if not self._leads_astray(value)}
        env |= {**manager.variables, **_SAFEGUARDS, "PATH": self._environ["PATH"]}
        env["PWD"] = self._home
        if manager.name.endswith("env"):
            env.pop(f"{manager.name.upper()}_DIR", None)  # It would stand in for the cwd.
        cwd = self._home if os.path.isdir(self._home) else "/"
        return ask([manager.program, *arguments], cwd, env, ANSWER_SECONDS)

    def _leads_astray(self, value: str) -> bool:
        """Whether a variable, such as BASH_ENV, names a path that is a plugin's."""
        return any(map(self._is_controlled, filter(os.path.isabs, value.split(":"))))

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


def ask(
    argv: Sequence[str | bytes], cwd: str, env: Mapping[str, str], timeout: float
) -> CompletedProcess[bytes]:
    """Run a program of the user's, unconfined. At TimeoutExpired its subprocesses end with it."""
    with Popen(
        argv, cwd=cwd, env=env, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, start_new_session=True
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except BaseException:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    return CompletedProcess(argv, process.returncode, stdout, stderr)


def _is_stale(program: str | UnresolvedShim | None, may_retry: bool) -> bool:
    if isinstance(program, UnresolvedShim):
        return may_retry
    return program is not None and not os.path.exists(program)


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
