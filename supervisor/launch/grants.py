"""Judge `read` and `write` grants against the disk as it is now.

No grant may reach what plugsup keeps or is made of. Where a read grant merely contains such a
folder, the namespace tier covers that folder up; every other overlap is refused.
"""

import os
import stat
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress

from msgspec import Struct

from supervisor.launch import folders
from supervisor.launch.containment import is_within, pin_exactly
from supervisor.launch.values import PinnedPath, RefusedError, config_refusal
from supervisor.launch.view import system_view, trace_symlinks
from supervisor.layout import BUNDLED_FOLDER, PACKAGE_FOLDER, HostPaths
from supervisor.settings import WORKSPACE, Grants, Tier

# Through these a child would reach other processes, or the hardware.
NEVER = ("/proc", "/dev")


class OpenedGrants(Struct, frozen=True):
    readable: tuple[PinnedPath, ...] = ()
    writable: tuple[PinnedPath, ...] = ()
    hidden: tuple[str, ...] = ()
    links: Mapping[str, str] = {}


class GrantChecker:
    """What is off limits on this host. `roots` maps the loaded plugins' names to their folders."""

    def __init__(self, places: HostPaths, roots: Mapping[str, str]) -> None:
        self._places = places
        self._system = system_view()
        # The symlinks on the way to the grants that were judged.
        self._links: dict[str, str] = {}
        self._home = os.path.realpath(os.path.expanduser("~"))
        owners = folders.recorded_owners(places)
        owners |= {places.data_path(name, root): root for name, root in roots.items()}
        self._roots = {*owners.values(), *map(os.path.realpath, places.plugins)}
        # The name of one that has never run is a guess, but its data's parent is certain.
        unseen = self._roots - set(owners.values())
        self._data = [*owners, *(places.data_path(os.path.basename(r), r) for r in unseen)]
        self._private = [os.path.realpath(each) for each in (places.state, *places.private)]

    def open(self, terms: Grants, tier: Tier, fds: ExitStack) -> OpenedGrants:
        writable = _outermost(map(self.check_write, terms.write))
        readable = sorted(set(map(self.check_read, terms.read)))
        hidden = [folder for path in readable for folder in self._to_hide(path, tier)]
        if any(is_within(grant, WORKSPACE) for grant in terms.write):
            folders.remember_writable(self._places, writable)
        return OpenedGrants(
            tuple(_pin(path, fds) for path in readable),
            tuple(_pin(path, fds) for path in writable),
            tuple(sorted(set(hidden))),
            self._links,
        )

    def writable_by_plugins(self) -> list[str]:
        """The write grants of all configured plugins, but for those that would be refused.

        What they left in an earlier workspace is still there, so those count too.
        """
        roams = any(is_within(grant, WORKSPACE) for grant in self._places.write_grants)
        found = folders.formerly_writable(self._places) if roams else []
        for grant in self._places.write_grants:
            with suppress(RefusedError):
                found.append(self.check_write(grant))
        return found

    def check_write(self, grant: str) -> str:
        """The real path of a grant that may be given. Any other raises `RefusedError`."""
        path, places = self._resolve("write", grant), self._places
        code = (PACKAGE_FOLDER, BUNDLED_FOLDER, sys.prefix, sys.base_prefix)
        closed = {
            "plugsup's config, secrets and state": [*self._private, *places.config_files],
            "a plugin's folder": self._roots,
            "a plugin's data": self._data,
            "plugsup's code": code,
            "which plugsup depends on": places.protected,
            "the system": [*self._system.trees, "/sys"],
        }
        if is_within(self._home, path):
            raise _refused("write", grant, "covers your home folder, whose dotfiles run as you")
        for what, guarded in closed.items():
            for real in map(os.path.realpath, guarded):
                if is_within(real, path) or is_within(path, real):
                    raise _refused("write", grant, f"overlaps {real}, {what}")
        for folder in map(os.path.realpath, sys.path):
            if is_within(folder, path):
                raise _refused("write", grant, f"covers {folder}, where Python looks for our code")
        # Whoever can replace a symlink on the way chooses what we read or run next time.
        ways = (
            *places.private,
            *places.config_files,
            *places.plugins,
            *places.followed,
            *places.protected,
            *code,
        )
        for way in (*ways, *sys.argv[:1]):
            for link in trace_symlinks(os.path.abspath(way))[1]:
                if is_within(link, path):
                    raise _refused("write", grant, f"covers {link}, a symlink that plugsup follows")
        return path

    def check_read(self, grant: str) -> str:
        path = self._resolve("read", grant)
        for folder in self._private:
            if is_within(path, folder):
                raise _refused("read", grant, f"lies in {folder}, which is plugsup's own")
        for data in self._data:
            if is_within(path, data) or path == os.path.dirname(data):
                raise _refused("read", grant, f"overlaps {data}, a plugin's data")
        for file in map(os.path.realpath, self._places.config_files):
            # A cover over one file falls off when the file is replaced, as every editor does.
            if is_within(file, path) and not any(is_within(file, f) for f in self._private):
                raise _refused("read", grant, f"covers {file}, plugsup's config")
        return path

    def _to_hide(self, path: str, tier: Tier) -> list[str]:
        # Whole parents of data folders, so that one which is made later is hidden too.
        private = {*self._private, *map(os.path.dirname, self._data)}
        inside = sorted(folder for folder in private if is_within(folder, path))
        if inside and tier != "namespace":
            raise _refused("read", path, f"covers {inside[0]}, which the {tier} tier cannot hide")
        for folder in inside:
            os.makedirs(folder, 0o700, exist_ok=True)
        # A `data` that is a symlink holds nobody's data, and a cover would follow it.
        return [folder for folder in inside if not os.path.islink(folder)]

    def _resolve(self, kind: str, grant: str) -> str:
        path = grant
        if is_within(grant, WORKSPACE):
            path = find_workspace(self._places.workspace) + grant.removeprefix(WORKSPACE)
        real, links = trace_symlinks(path)
        for link in links:
            if self._could_be_planted(link):
                message = f"passes through the symlink {link}, which a plugin could have made"
                raise _refused(kind, grant, message, f"If you mean {real}, grant that")
        for folder in NEVER:
            if is_within(real, folder) or is_within(folder, real):
                raise _refused(kind, grant, f"overlaps {folder}")
        self._links |= links
        return real

    def _could_be_planted(self, link: str) -> bool:
        """Whether a write grant, now or at any other time, could cover this symlink."""
        fixed, folder = (self._home, *self._system.trees), os.path.dirname(link)
        while not (any(is_within(path, folder) for path in fixed) or self._system.shows(folder)):
            # Its owner can take the write permission away afterwards, or move it from above.
            if os.stat(folder).st_uid == os.geteuid() or os.access(folder, os.W_OK):
                return True
            folder = os.path.dirname(folder)
        return False


def find_workspace(workspace: str | None) -> str:
    """Raises `RefusedError` if it cannot be what the user means."""
    home = os.path.realpath(os.path.expanduser("~"))
    # Desktop agents start their servers in / or the home folder, with no project in mind.
    if workspace is None or is_within(home, os.path.realpath(workspace)):
        message = f"{WORKSPACE} would be {workspace or 'nothing'}, which is no project"
        raise _refused_with(f"{message}. Name one with --workspace")
    return workspace


def _outermost(paths: Iterable[str]) -> list[str]:
    found: list[str] = []
    for path in sorted(paths):
        if not any(is_within(path, outer) for outer in found):
            found.append(path)
    return found


def _pin(path: str, fds: ExitStack) -> PinnedPath:
    try:
        pinned = pin_exactly(path, fds)
    except OSError as fault:
        message = f"the granted path {path} cannot be opened: {fault.strerror}"
        raise _refused_with(f"{message}. Create it, or revoke it") from None
    if stat.S_IFMT(os.fstat(pinned.fd).st_mode) not in (stat.S_IFDIR, stat.S_IFREG):
        raise _refused_with(f"the granted path {path} is neither a folder nor a file. Revoke it")
    return pinned


def _refused(
    kind: str, grant: str, why: str, remedy: str = "Grant a narrower folder"
) -> RefusedError:
    return _refused_with(f"the {kind} grant {grant} {why}. {remedy}")


def _refused_with(message: str) -> RefusedError:
    return config_refusal(message)
