"""Read a plugin's files without ever leaving its folder. This is the loader's only way to them.

A path is first resolved one name at a time, symlinks included, and must end under the plugin's
root. The resolved path is then opened without following any link, so a link that is swapped in
between the check and the read fails the read.
"""

import enum
from collections.abc import Callable
from typing import TypeVar

import attrs
from msgspec import Struct

from supervisor.bugs import log_bug
from supervisor.bundle.diagnostics import ESCAPE_RULE, Diagnostic
from supervisor.bundle.filesystem import FileKind, FileSystem
from supervisor.bundle.limits import LoadLimits

# Names looked up for one path, links included. Counting names, not links, also bounds a chain of
# links with very long targets. The root is the user's own path, so it gets far more.
_PATH_STEPS = 64
_ROOT_STEPS = 2048

PathParts = tuple[str, ...]
T = TypeVar("T")


class Cause(enum.Enum):
    """What is wrong with a `BadFile`. MALFORMED means that it was read, but can't be parsed."""

    MISSING = enum.auto()
    ESCAPES = enum.auto()
    WRONG_KIND = enum.auto()
    TOO_LARGE = enum.auto()
    UNREADABLE = enum.auto()
    MALFORMED = enum.auto()


class BadFile(Struct, frozen=True):
    """Why a file or folder is unusable. `reason` continues a sentence that starts with its path."""

    reason: str
    cause: Cause = Cause.MALFORMED

    def diagnostic(self, section: str, rule: str, origin: str) -> Diagnostic:
        """Report under the given rule, unless this is an escape, which has a rule of its own."""
        if self.cause is Cause.ESCAPES:
            section, rule = "4.1", ESCAPE_RULE
        return Diagnostic(section, rule, origin, f"{origin} {self.reason}.")

    def component_diagnostics(self, section: str, rule: str, origin: str) -> list[Diagnostic]:
        """Report on the fixed path of a component, such as `mcp.json`, which may well be absent."""
        if self.cause is Cause.MISSING:
            return []
        if self.cause is Cause.WRONG_KIND:
            section, rule = "6.2", "component-location-wrong-kind"
        return [self.diagnostic(section, rule, origin)]


_MISSING = BadFile("does not exist; check the path", Cause.MISSING)
_ESCAPES = BadFile(
    "resolves outside the plugin folder; replace the symlink with a copy inside it", Cause.ESCAPES
)
_DANGLING = BadFile("goes through a symlink to nothing; repair or remove it", Cause.WRONG_KIND)
_LOOP = BadFile(
    "goes through a symlink loop, or too many links or folders; give it a direct path",
    Cause.WRONG_KIND,
)


class ResolvedPath(Struct, frozen=True):
    """Where a path really leads: its names from the root on, free of links, and what is there."""

    parts: PathParts
    kind: FileKind


@attrs.frozen
class PluginFolder:
    """A plugin's folder, through which all its files are read. `root` has its links resolved.

    Each call checks its path afresh, and none raises. `limits` are those of the whole load. `fs`
    is left out of comparisons, so that two loads of one plugin are equal.
    """

    fs: FileSystem = attrs.field(eq=False, repr=False)
    root: str
    limits: LoadLimits

    def locate(self, path: str) -> ResolvedPath | BadFile:
        """Resolve a path under the root.

        An escape is reported before any other failure, so no diagnostic tells what exists outside.
        """
        root = tuple(filter(None, self.root.split("/")))
        reached, kind = _resolve(self.fs, root, path, _PATH_STEPS)
        if reached[: len(root)] != root:
            return _ESCAPES
        return kind if isinstance(kind, BadFile) else ResolvedPath(reached[len(root) :], kind)

    def has(self, path: str) -> bool:
        """Whether anything is at the path. A broken link counts: reading it says what is wrong."""
        return not is_missing(self.locate(path))

    def read(self, path: str, limit: int | None = None) -> bytes | BadFile:
        """Read a file of at most `limit` bytes, which by default is `limits.file_bytes`."""
        limit = self.limits.file_bytes if limit is None else limit
        data = self._fetch(path, FileKind.FILE, self.fs.read, limit + 1)
        if not isinstance(data, BadFile) and len(data) > limit:
            return BadFile(f"is over the limit of {limit:,} bytes; shorten it", Cause.TOO_LARGE)
        return data

    def names(self, path: str, limit: int) -> list[str] | BadFile:
        """List a folder, sorted. Over the limit nothing is listed, as a part would be arbitrary."""
        names = self._fetch(path, FileKind.FOLDER, self.fs.names, limit + 1)
        if isinstance(names, BadFile):
            return names
        if len(names) > limit:
            return BadFile(f"has more than {limit:,} entries; remove some", Cause.TOO_LARGE)
        return sorted(names)

    def _fetch(self, path: str, kind: FileKind, fetch: Callable[..., T], count: int) -> T | BadFile:
        """Resolve a path that must lead to a `kind`, and `fetch` it from the file system."""
        target = self.locate(path)
        if isinstance(target, BadFile):
            return target
        if target.kind is not kind:
            return BadFile(f"is {target.kind.value}; make it {kind.value}", Cause.WRONG_KIND)
        try:
            return fetch(self.root, target.parts, count)
        except Exception as error:
            return _unreadable(error)


def open_folder(fs: FileSystem, root: str, limits: LoadLimits) -> PluginFolder | BadFile:
    """Resolve the folder that the user named."""
    try:
        path = fs.absolute(root)
    except Exception as error:
        return _unreadable(error)
    reached, kind = _resolve(fs, (), path, _ROOT_STEPS)
    if isinstance(kind, BadFile):
        return kind
    if kind is not FileKind.FOLDER:
        return BadFile(f"is {kind.value}; name the folder that holds plugin.json", Cause.MISSING)
    return PluginFolder(fs, "/" + "/".join(reached), limits)


def is_missing(result: object) -> bool:
    """Whether the result of a read or a look-up says that nothing is at the path."""
    return isinstance(result, BadFile) and result.cause is Cause.MISSING


def _resolve(
    fs: FileSystem, start: PathParts, path: str, steps: int
) -> tuple[PathParts, FileKind | BadFile]:
    """Walk a path as the OS would, in at most `steps` names.

    Returns how far the walk got, and either what is there or why it got no further.
    """
    here, kind = list(start), FileKind.FOLDER
    # A stack of names, each with the failure to report if it is absent.
    pending = [(name, _MISSING) for name in reversed(path.split("/", steps))]
    while pending:
        name, if_absent = pending.pop()
        if (steps := steps - 1) < 0:
            return tuple(here), _LOOP
        if kind is not FileKind.FOLDER:
            return tuple(here), if_absent
        if name == "..":
            del here[-1:]
        elif name not in ("", "."):
            candidate = "/" + "/".join([*here, name])
            try:
                kind = fs.kind(candidate)
                target = fs.link_target(candidate) if kind is FileKind.LINK else None
            except (FileNotFoundError, NotADirectoryError):
                return tuple(here), if_absent
            except Exception as error:
                return tuple(here), _unreadable(error)
            if target is None:
                here.append(name)
                continue
            kind = FileKind.FOLDER
            if target.startswith("/"):
                here.clear()
            # What `split` leaves unsplit lies beyond the last step, so it is never looked up.
            pending += [(name, _DANGLING) for name in reversed(target.split("/", steps))]
    return tuple(here), kind


def _unreadable(error: Exception) -> BadFile:
    """Turn any exception of a file system into a failure, since loading never raises.

    `os` raises OSError, or ValueError for a NUL in a path. Anything else is a bug, in plugsup or in
    a file system that an embedder brought, and is logged.
    """
    if not isinstance(error, OSError | ValueError):
        log_bug("reading a plugin's file", error)
    detail = getattr(error, "strerror", None) or type(error).__name__
    return BadFile(f"can't be read ({detail}); check its name and permissions", Cause.UNREADABLE)
