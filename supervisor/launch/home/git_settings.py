"""Give a child that may write a repository the user's git identity and ignore list.

The user's config files are copied into the child's HOME with all but a few keys left out, so no
credential helper, token, hook or signing program comes along. Each `includeIf` stays a condition,
which the child's own git, GitPython or libgit2 then tests. So plugsup need not know which
repositories there are, and never runs git on one, or reads its config.

    .gitconfig       begins with a block of ours, which includes the next; the rest is the child's
    .plugsup/git/0   the user's settings
    .plugsup/git/N   those under a condition, and the ignore lists
"""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import islice

from msgspec.structs import replace

from supervisor.launch.containment import (
    enclosing_folder,
    is_within,
    overlaps,
    pin_exactly,
    read_pinned_file,
    read_regular_file,
)
from supervisor.launch.git_syntax import GitSetting, parse_config
from supervisor.launch.grants import OpenedGrants
from supervisor.launch.home.folder import OWN_FOLDER, ChildHome
from supervisor.launch.toolchain import Toolchains
from supervisor.launch.values import RefusedError
from supervisor.launch.view import trace_symlinks
from supervisor.quota.polling import PollingThread
from supervisor.settings import KIB, MIB, WORKSPACE

CONFIG_NAME, SYSTEM_CONFIG = ".gitconfig", "/etc/gitconfig"
VARIABLES = (
    *("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"),
    "EMAIL",
)
# Who commits, and what a commit holds. None of these names a program or holds a secret.
_KEPT_KEYS = {
    *(f"{role}.{part}" for role in ("user", "author", "committer") for part in ("name", "email")),
    *("user.useconfigonly", "core.autocrlf", "core.eol", "init.defaultbranch", "safe.directory"),
}
# What `git lfs install` sets. Without it, large files would be committed whole.
_LFS_VALUE = re.compile(r"true|git-lfs (clean|smudge|filter-process)( --skip| --| %f)*")
_LOGIN_IN_URL = re.compile(r"(https?://|://[^/]*:)[^/]*@")
_IGNORE_KEY = "core.excludesfile"
_NO_SIGNING = GitSetting("commit.gpgsign", "false"), GitSetting("tag.gpgsign", "false")
_FOLDER = f"{OWN_FOLDER}/git"
_BEGIN, _END = b"# plugsup rewrites this block.\n", b"# The end of plugsup's block.\n"
MAX_FILES, MAX_SETTINGS, CONFIG_BYTES = 100, 2000, 128 * KIB
POLL_SECONDS = 1.0


class GitSettings:
    """The git settings of one launch.

    `granted` are its paths, and `environ` is plugsup's own.
    `shows_config` says that ~/.gitconfig is granted.
    `sources` are the files that the last `write` looked for, each with its version then.
    """

    def __init__(
        self,
        environ: Mapping[str, str],
        toolchains: Toolchains,
        granted: OpenedGrants,
        *,
        shows_config: bool,
    ) -> None:
        self._environ, self._toolchains = environ, toolchains
        self._shows_config = shows_config
        # Where its repositories can be. The children of all workspaces share one HOME.
        self._scope = [pinned.path for pinned in granted.writable]
        if any(is_within(grant, WORKSPACE) for grant in granted.real_paths):
            self._scope = ["/"]
        self._granted = {pinned.path for pinned in (*granted.readable, *granted.writable)}
        self._hidden = granted.hidden
        self._home = toolchains.home
        self.sources: list[tuple[str, object]] = []
        self._files: list[bytes] = []

    def write(self, home: ChildHome) -> None:
        """Read the user's files as they are now, and bring the child's HOME up to date."""
        self.sources, self._files = [], [b""]
        xdg = (self._environ.get("XDG_CONFIG_HOME") or f"{self._home}/.config") + "/git"
        settings = list(self._copy_ignore_list(home, f"{xdg}/ignore", is_trusted=True))
        for file in self._config_files(xdg):
            settings += self._filter(home, file, is_trusted=True)
        shown = b""
        if self._shows_config:
            # A plain link would do for neither its conditions nor its signing key.
            shown = self._read(f"{self._home}/{CONFIG_NAME}", is_trusted=True)
            shown = shown.removeprefix(b"\xef\xbb\xbf") + b"\n"
            settings += _NO_SIGNING
        self._files[0] = _render(self._in_gitpythons_order(home, settings))
        include = _render([GitSetting("include.path", f"{home.path}/{_FOLDER}/0")])
        _store(home, self._files if settings else [], shown + include if settings else b"")

    def follow(self, home: str, until: ExitStack) -> None:
        """Write again whenever one of the user's files changes, until `until` closes."""
        _followed[self] = home
        until.callback(_followed.pop, self)
        with suppress(OSError):  # We are out of threads. The next launch catches up.
            _follower.wake()

    def _config_files(self, xdg: str) -> Iterator[str]:
        """The files that the user's git reads for every repository, the weakest first."""
        if self._environ.get("GIT_CONFIG_NOSYSTEM", "").lower() in ("", "0", "false", "no", "off"):
            yield self._environ.get("GIT_CONFIG_SYSTEM", SYSTEM_CONFIG)
        if "GIT_CONFIG_GLOBAL" in self._environ:
            yield self._environ["GIT_CONFIG_GLOBAL"]
        else:
            yield from (f"{xdg}/config", f"{self._home}/{CONFIG_NAME}")

    def _filter(self, home: ChildHome, file: str, is_trusted: bool) -> Iterator[GitSetting]:
        """The settings to keep of a file, and of those that it includes.

        `is_trusted` says that no plugin had a say in naming this file.
        """
        text = os.fsdecode(self._read(file, is_trusted))
        if text and self._toolchains.is_reached_through_controlled(file):
            is_trusted = False
        for setting in islice(parse_config(text), MAX_SETTINGS):
            named = os.path.join(os.path.dirname(file), self._expand(setting.value))
            if _is_kept(setting):
                yield setting
            elif setting.subsection is None:
                if setting.key == "include.path":
                    yield from self._filter(home, named, is_trusted)
                elif setting.key == _IGNORE_KEY and os.path.isabs(self._expand(setting.value)):
                    yield GitSetting(_IGNORE_KEY, os.devnull)  # In case that there is no such file.
                    yield from self._copy_ignore_list(home, named, is_trusted)
                elif setting.key == _IGNORE_KEY:
                    yield setting  # It is relative to the repository.
            elif setting.key == "includeif.path" and len(self.sources) < MAX_FILES:
                condition = self._condition(setting.subsection, file)
                if condition and (content := _render([*self._filter(home, named, is_trusted)])):
                    yield replace(setting, subsection=condition, value=self._add(home, content))

    def _in_gitpythons_order(self, home: ChildHome, settings: list[GitSetting]) -> list[GitSetting]:
        """The same settings for git, arranged so that the last one wins in GitPython too.

        That reads a file's includes after the file, the last first, and each only once.
        """
        includes = [setting for setting in settings if setting.key == "includeif.path"]
        if not includes:
            return settings
        end = settings.index(includes[-1]) + 1
        if rest := _render(settings[end:]):
            includes.append(GitSetting("include.path", self._add(home, rest)))
            settings = [*settings[:end], includes[-1]]
        return [*reversed(includes), *settings]

    def _condition(self, written: str, file: str) -> str | None:
        """A condition as it must read in the child's HOME, or None if it cannot hold there."""
        kind, _, pattern = written.partition(":")
        if kind not in ("gitdir", "gitdir/i"):
            return None if _LOGIN_IN_URL.search(pattern) else written
        if pattern.startswith("./"):
            pattern = os.path.dirname(os.path.realpath(file)) + pattern[1:]
        pattern = self._expand(pattern)
        if not pattern.startswith("/"):
            return written
        # The child finds a repository by its real path.
        fixed = os.path.dirname(re.split(r"[*?[\\]", pattern)[0])
        real = os.path.realpath(fixed)
        if any(overlaps(real.lower(), path.lower()) for path in self._scope):
            return f"{kind}:{real.rstrip('/')}{pattern.removeprefix(fixed.rstrip('/'))}"
        return None

    def _copy_ignore_list(
        self, home: ChildHome, file: str, is_trusted: bool
    ) -> Iterator[GitSetting]:
        if content := self._read(file, is_trusted, MIB):
            yield GitSetting(_IGNORE_KEY, self._add(home, content))

    def _add(self, home: ChildHome, content: bytes) -> str:
        """Add a file to those for the child's HOME, and return its path."""
        self._files.append(content)
        return f"{home.path}/{_FOLDER}/{len(self._files) - 1}"

    def _expand(self, path: str) -> str:
        return self._home + path[1:] if path.startswith("~/") else path

    def _read(self, file: str, is_trusted: bool, limit: int = CONFIG_BYTES) -> bytes:
        """A file's content. If a plugin could have chosen it, it must be granted to this one."""
        if len(self.sources) >= MAX_FILES or not os.path.isabs(file) or "\0" in file:
            return b""
        self.sources.append((file, version := _version_of(file)))
        if version is None:
            return b""
        # Resolved before the check, and then opened exactly, so that no swap can come between.
        real, links = trace_symlinks(file)
        is_users_choice = is_trusted and not any(map(self._toolchains.is_controlled, links))
        is_hidden = enclosing_folder(real, self._hidden)
        is_granted = enclosing_folder(real, self._granted) and not is_hidden
        if not (is_users_choice or is_granted):
            return b""
        with suppress(OSError, RefusedError), ExitStack() as fds:
            return read_pinned_file(pin_exactly(real, fds), limit)
        return b""


def _rewrite_outdated() -> None:
    """Most children have the same sources, so each file is looked at once for all of them."""
    version_of = functools.cache(_version_of)
    for settings, home in _followed.copy().items():
        if any(version_of(file) != version for file, version in settings.sources):
            with suppress(OSError, RefusedError), ExitStack() as fds:
                settings.write(ChildHome(pin_exactly(home, fds)))


# The settings of the running children, each with its HOME.
_followed: dict[GitSettings, str] = {}
_follower = PollingThread("git settings", POLL_SECONDS, _rewrite_outdated, _followed.__len__)


def _is_kept(setting: GitSetting) -> bool:
    if setting.subsection == "lfs" and setting.key.startswith("filter."):
        return bool(_LFS_VALUE.fullmatch(setting.value))
    return setting.subsection is None and setting.key in _KEPT_KEYS


def is_harmless(config: str) -> bool:
    """Whether a config file exists, and has no setting that a child would not be given anyway."""
    with suppress(OSError):
        text = os.fsdecode(read_regular_file(config, MIB))
        return all(map(_is_kept, parse_config(text)))
    return False


def remove_git_settings(home: ChildHome) -> None:
    if home.has(_FOLDER):
        _store(home, [], b"")


def _version_of(file: str) -> object:
    """A value that changes when the file does, and is None if there is no such file."""
    with suppress(OSError):
        status = os.stat(file)
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None


def _render(settings: Sequence[GitSetting]) -> bytes:
    return os.fsencode("".join(map(str, settings)))


def _store(home: ChildHome, files: Sequence[bytes], block: bytes) -> None:
    """Make `files` all that our folder holds, and `block` the start of the child's config."""
    with suppress(OSError):
        for number, content in reversed(list(enumerate(files))):
            home.write(f"{_FOLDER}/{number}", content)
        number = len(files)
        while number <= MAX_FILES + 1 and home.has(f"{_FOLDER}/{number}"):
            home.write(f"{_FOLDER}/{number}", b"")
            number += 1
    home.remove_empty_parents(f"{_FOLDER}/0")
    with suppress(OSError):
        own = home.read(CONFIG_NAME)
        if own.startswith(_BEGIN):
            _, _, own = own.rpartition(_END)
        home.write(CONFIG_NAME, _BEGIN + block + _END + own if block else own)
