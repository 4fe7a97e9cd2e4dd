"""Find a plugin's skills, and read their bodies and resources on demand."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import attrs

from supervisor.bundle.containment import PathFailure, PathFailureCause, PathParts, PluginFolder
from supervisor.bundle.diagnostics import ESCAPE_RULE, LIMIT_RULE, Diagnostic, quote, sanitize
from supervisor.bundle.documents import MalformedFile, is_encodable
from supervisor.bundle.filesystem import FileKind
from supervisor.bundle.limits import KIB, MIB, LoadLimits, OverBudget, WorkBudget
from supervisor.bundle.skill_file import Skill, parse_skill, split_skill

ORIGIN = "skills"

# The most that MCP's skills extension expects of one skill.
MAX_DIGESTED_FILES, MAX_DIGESTED_BYTES = 512, 16 * MIB
# Links let a tiny plugin show one large tree in every skill. Looking at a name counts as a read.
INVENTORY_BYTES, NAME_BYTES = 128 * MIB, 4 * KIB


@attrs.frozen
class SkillInventory:
    """A skill as it is on disk now. `files` has each size and SHA-256, unless they are too many."""

    name: str
    frontmatter: dict[str, Any]
    files: dict[str, tuple[int, str]] | None


@attrs.frozen
class SkillStore:
    """Holds only frontmatter. Every other read goes to the folder and is contained afresh."""

    _folder: PluginFolder
    _limits: LoadLimits
    _skills: tuple[Skill, ...] = ()
    # Each skill's folder. Only in the standard layout is that sure to bear its name.
    _places: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    # Whether a SKILL.md may lack frontmatter.
    _bare: bool = False

    def list(self) -> tuple[Skill, ...]:
        """The valid skills, sorted by name."""
        return self._skills

    def load_body(self, name: str) -> str | Diagnostic:
        """The Markdown after the frontmatter, with LF line ends."""
        if unknown := self._unknown(name):
            return unknown
        origin = f"{self._places[name]}/SKILL.md"
        data = self._folder.read(origin, self._limits.file_bytes)
        halves = data if isinstance(data, PathFailure) else split_skill(data, bare=self._bare)
        if isinstance(halves, PathFailure | MalformedFile):
            return sanitize(_invalid(origin, halves), self._limits)
        return halves[1]

    def list_resources(self, name: str) -> tuple[str, ...] | Diagnostic:
        """The skill's other files, sorted, leaving out any that lie outside the plugin."""
        if unknown := self._unknown(name):
            return unknown
        origin = self._places[name]
        files = _files_under(self._folder, origin, self._limits.folder_entries)
        if isinstance(files, PathFailure):
            return self._unreadable(origin, files)
        return tuple(sorted(path for path in files if path != "SKILL.md"))

    def load_resource(self, name: str, path: str) -> bytes | Diagnostic:
        """One file, by its path relative to the skill's folder."""
        if unknown := self._unknown(name):
            return unknown
        origin = f"{self._places[name]}/{path}"
        if path.startswith("/") or ".." in path.split("/"):
            message = f'{quote(path)} is refused; give a path within the skill, without "..".'
            return sanitize(Diagnostic("4.1", ESCAPE_RULE, origin, message), self._limits)
        data = self._folder.read(origin, self._limits.resource_bytes)
        return self._unreadable(origin, data) if isinstance(data, PathFailure) else data

    def inventories(self, names: Iterable[str]) -> Iterator[SkillInventory]:
        """For names from `list`. Skips what the standard calls invalid; stops at a budget."""
        from supervisor.bundle.frontmatter_types import typed_frontmatter

        limits = self._limits
        reading, parsing = WorkBudget(INVENTORY_BYTES), WorkBudget(limits.all_frontmatter_size)
        with suppress(OverBudget):
            for name in names:
                data = self._folder.read(f"{self._places[name]}/SKILL.md", limits.file_bytes)
                reading.spend(limits.file_bytes if isinstance(data, PathFailure) else len(data))
                if (
                    not isinstance(data, PathFailure)
                    and isinstance(parse_skill(data, name, limits, parsing), Skill)
                    and not isinstance(halves := split_skill(data), MalformedFile)
                ):
                    yield SkillInventory(
                        name, typed_frontmatter(halves[0]), self._sums(name, reading)
                    )

    def _sums(self, name: str, reading: WorkBudget) -> dict[str, tuple[int, str]] | None:
        # Twice as many names, since folders count too.
        paths = _files_under(self._folder, self._places[name], 2 * MAX_DIGESTED_FILES, reading)
        if isinstance(paths, PathFailure) or len(paths) > MAX_DIGESTED_FILES:
            return None
        files, left = {}, MAX_DIGESTED_BYTES
        for path in sorted(paths):
            data = self._folder.read(f"{self._places[name]}/{path}", left)
            if not isinstance(data, PathFailure):
                reading.spend(len(data))
                left -= len(data)
                files[path] = len(data), hashlib.sha256(data).hexdigest()
            elif data.cause is PathFailureCause.TOO_LARGE:
                reading.spend(left)
                return None
        return files if "SKILL.md" in files else None

    def _unknown(self, name: str) -> Diagnostic | None:
        if any(skill.name == name for skill in self._skills):
            return None
        message = f"There is no skill named {quote(name)}; use a name from the list of skills."
        return Diagnostic("7.1", "skill-not-found", ORIGIN, message)

    def _unreadable(self, origin: str, refusal: PathFailure) -> Diagnostic:
        return sanitize(refusal.diagnostic("7.1", "resource-unreadable", origin), self._limits)


def load_skills(folder: PluginFolder, limits: LoadLimits) -> tuple[SkillStore, list[Diagnostic]]:
    names = folder.names(ORIGIN, limits.folder_entries)
    if isinstance(names, PathFailure):
        rule = LIMIT_RULE if names.cause is PathFailureCause.TOO_LARGE else "skill-invalid"
        return SkillStore(folder, limits), names.at_location("7.1", rule, ORIGIN)

    def parse(data: bytes, place: str, shared: WorkBudget) -> Skill | MalformedFile:
        return parse_skill(data, place.removeprefix("skills/"), limits, shared)

    return read_skills(folder, [f"skills/{name}" for name in names], parse, limits)


def read_skills(
    folder: PluginFolder,
    places: Iterable[str],
    parse: Callable[[bytes, str, WorkBudget], Skill | MalformedFile],
    limits: LoadLimits,
    *,
    bare: bool = False,
) -> tuple[SkillStore, list[Diagnostic]]:
    """Read the SKILL.md in each of these folders, within the limits for a whole plugin."""
    where: dict[str, str] = {}
    skills: list[Skill] = []
    found: list[Diagnostic] = []
    size, shared = 0, WorkBudget(limits.all_frontmatter_size)
    for place in places:
        origin = f"{place}/SKILL.md"
        data = folder.read(origin, limits.file_bytes)
        if isinstance(data, PathFailure) and data.cause is PathFailureCause.MISSING:
            continue
        # Invalid skills count too: they cost as much to read.
        count = len(skills) + len(found)
        size += 0 if isinstance(data, PathFailure) else len(data)
        if count >= limits.skills or size > limits.all_skill_bytes or not shared.left:
            message = (
                f"Only the first {count:,} skills are read, as a plugin may have {limits.skills:,},"
                f" with {limits.all_skill_bytes:,} bytes and a frontmatter size of"
                f" {limits.all_frontmatter_size:,} in all; split the plugin."
            )
            found.insert(0, Diagnostic("7.1", LIMIT_RULE, ORIGIN, message))
            break
        skill = data if isinstance(data, PathFailure) else parse(data, place, shared)
        if isinstance(skill, Skill):
            skills.append(skill)
            where[skill.name] = place
        else:
            found.append(_invalid(origin, skill))
    skills.sort(key=lambda skill: skill.name)
    return SkillStore(folder, limits, tuple(skills), where, bare), found


def _invalid(origin: str, why: PathFailure | MalformedFile) -> Diagnostic:
    if isinstance(why, PathFailure):
        return why.diagnostic("7.1", "skill-invalid", origin)
    return Diagnostic("7.1", "skill-invalid", origin, f"{origin} {why.reason}.")


def _files_under(
    folder: PluginFolder, top: str, limit: int, budget: WorkBudget | None = None
) -> list[str] | PathFailure:
    """Walk `top`, following links that stay in the plugin, over at most `limit` entries."""
    start = folder.locate(top)
    if isinstance(start, PathFailure):
        return start
    files, left = [], limit
    pending: list[tuple[str, tuple[PathParts, ...]]] = [("", (start.parts,))]
    while pending:
        prefix, trail = pending.pop()
        names = folder.names(f"{top}/{prefix}", left)
        if isinstance(names, PathFailure):
            if names.cause is PathFailureCause.TOO_LARGE:
                return PathFailure(
                    PathFailureCause.TOO_LARGE, f"holds over {limit:,} entries; remove some"
                )
            if not prefix:
                return names
            continue
        left -= len(names)
        if budget:
            budget.spend(len(names) * NAME_BYTES)
        for name in filter(is_encodable, names):
            place = folder.locate(f"{top}/{prefix}{name}")
            if isinstance(place, PathFailure):
                continue
            if place.kind is FileKind.FILE:
                files.append(prefix + name)
            elif place.kind is FileKind.FOLDER and not _leads_back(place.parts, trail):
                pending.append((f"{prefix}{name}/", (*trail, place.parts)))
    return files


def _leads_back(parts: PathParts, trail: tuple[PathParts, ...]) -> bool:
    return any(walked[: len(parts)] == parts for walked in trail)
