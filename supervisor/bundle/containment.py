"""The only way to a plugin's files: resolve, check against the root, then read without links."""

import enum

import attrs
from msgspec import Struct

from supervisor.bundle.diagnostics import ESCAPE_RULE, WRONG_KIND_RULE, Diagnostic
from supervisor.bundle.filesystem import FileKind, FileSystem

# Names looked up for one path, links included. Counting names, not links, also bounds a chain of
# links with very long targets. The root is the user's own path, so it gets far more.
_PATH_STEPS = 64
_ROOT_STEPS = 2048

PathParts = tuple[str, ...]


class PathFailureCause(enum.Enum):
    MISSING = enum.auto()
    ESCAPES = enum.auto()
    WRONG_KIND = enum.auto()
    TOO_LARGE = enum.auto()
    UNREADABLE = enum.auto()


class PathFailure(Struct, frozen=True):
    """Why a path was not read. `reason` continues a sentence that starts with the path."""

    cause: PathFailureCause
    reason: str

    def diagnostic(self, section: str, rule: str, origin: str) -> Diagnostic:
        """Report under the given rule, unless this is an escape, which has a rule of its own."""
        if self.cause is PathFailureCause.ESCAPES:
            section, rule = "4.1", ESCAPE_RULE
        return Diagnostic(section, rule, origin, f"{origin} {self.reason}.")

    def at_location(self, section: str, rule: str, origin: str) -> list[Diagnostic]:
        """Report for a component's fixed location, which is allowed to be absent."""
        if self.cause is PathFailureCause.MISSING:
            return []
        if self.cause is PathFailureCause.WRONG_KIND:
            section, rule = "6.2", WRONG_KIND_RULE
        return [self.diagnostic(section, rule, origin)]


_MISSING = PathFailure(PathFailureCause.MISSING, "does not exist; check the path")
_ESCAPES = PathFailure(
    PathFailureCause.ESCAPES,
    "resolves outside the plugin folder; replace the symlink with a copy inside it",
)
_DANGLING = PathFailure(
    PathFailureCause.WRONG_KIND, "goes through a symlink to nothing; repair or remove it"
)
_LOOP = PathFailure(
    PathFailureCause.WRONG_KIND,
    "goes through a symlink loop, or too many links or folders; give it a direct path",
)


class ResolvedPath(Struct, frozen=True):
    """Where a path really is: its link-free names, and what is there."""

    parts: PathParts
    kind: FileKind


@attrs.frozen
class PluginFolder:
    """A resolved plugin root. Each call checks its path afresh, and none raises."""

    fs: FileSystem = attrs.field(eq=False, repr=False)
    root: str

    def locate(self, path: str) -> ResolvedPath | PathFailure:
        """Resolve a path under the root. The parts of the answer are relative to the root."""
        root = tuple(filter(None, self.root.split("/")))
        reached, found = _follow(self.fs, root, path, _PATH_STEPS)
        # Judged before `found`, so that a diagnostic never tells what exists outside.
        if reached[: len(root)] != root:
            return _ESCAPES
        return (
            found if isinstance(found, PathFailure) else ResolvedPath(reached[len(root) :], found)
        )

    def read(self, path: str, limit: int) -> bytes | PathFailure:
        parts = self._expect(path, FileKind.FILE)
        if isinstance(parts, PathFailure):
            return parts
        try:
            data = self.fs.read(self.root, parts, limit + 1)
        except Exception as error:
            return _unreadable(error)
        if len(data) > limit:
            return PathFailure(
                PathFailureCause.TOO_LARGE, f"is over the limit of {limit:,} bytes; shorten it"
            )
        return data

    def names(self, path: str, limit: int) -> list[str] | PathFailure:
        """List a folder, sorted. One past the limit is refused whole: a part would be arbitrary."""
        parts = self._expect(path, FileKind.FOLDER)
        if isinstance(parts, PathFailure):
            return parts
        try:
            names = self.fs.names(self.root, parts, limit + 1)
        except Exception as error:
            return _unreadable(error)
        if len(names) > limit:
            return PathFailure(
                PathFailureCause.TOO_LARGE, f"has more than {limit:,} entries; remove some"
            )
        return sorted(names)

    def _expect(self, path: str, kind: FileKind) -> PathParts | PathFailure:
        place = self.locate(path)
        if isinstance(place, PathFailure):
            return place
        if place.kind is not kind:
            return PathFailure(
                PathFailureCause.WRONG_KIND, f"is {place.kind.value}; make it {kind.value}"
            )
        return place.parts


def open_folder(fs: FileSystem, root: str) -> PluginFolder | PathFailure:
    """Resolve the folder that the user named."""
    try:
        path = fs.absolute(root)
    except Exception as error:
        return _unreadable(error)
    reached, found = _follow(fs, (), path, _ROOT_STEPS)
    if isinstance(found, PathFailure):
        return found
    if found is not FileKind.FOLDER:
        return PathFailure(
            PathFailureCause.MISSING, f"is {found.value}; name the folder that holds plugin.json"
        )
    return PluginFolder(fs, "/" + "/".join(reached))


def _follow(
    fs: FileSystem, start: PathParts, path: str, steps: int
) -> tuple[PathParts, FileKind | PathFailure]:
    """Walk as the OS would; return how far the walk got, and what it found there."""
    here, kind = list(start), FileKind.FOLDER
    pending = [(name, False) for name in reversed(path.split("/", steps))]
    while pending:
        name, from_link = pending.pop()
        absent = _DANGLING if from_link else _MISSING
        if (steps := steps - 1) < 0:
            return tuple(here), _LOOP
        if kind is not FileKind.FOLDER:
            return tuple(here), absent
        if name == "..":
            del here[-1:]
        elif name not in ("", "."):
            candidate = "/" + "/".join([*here, name])
            try:
                kind = fs.kind(candidate)
                target = fs.link_target(candidate) if kind is FileKind.LINK else None
            except (FileNotFoundError, NotADirectoryError):
                return tuple(here), absent
            except Exception as error:
                return tuple(here), _unreadable(error)
            if target is None:
                here.append(name)
                continue
            here, kind = [] if target.startswith("/") else here, FileKind.FOLDER
            # What `split` leaves unsplit lies beyond the last step, so it is never looked up.
            pending += [(name, True) for name in reversed(target.split("/", steps))]
    return tuple(here), kind


def _unreadable(error: Exception) -> PathFailure:
    # Any exception counts: `os` raises ValueError for a NUL, and embedders bring file systems.
    why = error.strerror if isinstance(error, OSError) else None
    return PathFailure(
        PathFailureCause.UNREADABLE,
        f"can't be read ({why or type(error).__name__}); check its name and permissions",
    )
