"""Find a vendor's skills, and read them as forgivingly as its client does."""

import posixpath
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from supervisor.bundle.containment import PathFailure, PathFailureCause, PluginFolder
from supervisor.bundle.diagnostics import LIMIT_RULE, Diagnostic
from supervisor.bundle.documents import MalformedFile
from supervisor.bundle.filesystem import FileKind
from supervisor.bundle.limits import LoadLimits, OverBudget, WorkBudget
from supervisor.bundle.skill_file import (
    NAME,
    Skill,
    read_fields,
    skill_from_fields,
    split_skill,
    too_large,
)
from supervisor.bundle.skills import ORIGIN, SkillStore, read_skills
from supervisor.bundle.vendors.manifest import VendorManifest, inner_path, is_present, slug

_FIELD = re.compile(r"^(name|description):(.*(?:\n[ \t].*)*)", re.MULTILINE)


def load_skills(
    folder: PluginFolder, definition: VendorManifest, limits: LoadLimits
) -> tuple[SkillStore, list[Diagnostic]]:
    found: list[Diagnostic] = []
    places: dict[str, None] = {}
    looking = WorkBudget(limits.folder_entries)
    try:
        for pattern in _patterns(folder, definition):
            looking.spend(1)
            if pattern is None:
                message = '"skills" takes the paths of folders inside the plugin.'
                found.append(definition.warning("path-invalid", message))
                continue
            # Cursor allows wildcards, and the path of the file itself.
            pattern = posixpath.dirname(pattern) if pattern.endswith("SKILL.md") else pattern
            top, *wild = re.split(r"(?:^|/)[^/*]*\*", pattern, maxsplit=1)
            looking.spend(len(pattern) if wild else 0)  # Compiling it is the dear part.
            depth = 6 if wild else definition.layout.skill_depth
            for place in _search(folder, top or ".", depth, looking):
                if isinstance(place, Diagnostic):
                    found.append(place)
                elif not wild or fnmatchcase(place, pattern.replace("**/", "*")):
                    places[place] = None
    except OverBudget:
        message = f"The search for skills ends after {limits.folder_entries:,} names; remove some."
        found.append(Diagnostic("7.1", LIMIT_RULE, ORIGIN, message))
    taken: set[str] = set()

    def parse(data: bytes, place: str, shared: WorkBudget) -> Skill | MalformedFile:
        last = posixpath.basename(folder.root if place == "." else place)
        skill = _parse(data, slug(last), taken, limits, shared)
        if isinstance(skill, Skill):
            taken.add(skill.name)
        return skill

    store, faults = read_skills(folder, places, parse, limits, bare=True)
    return store, found + faults


def _patterns(folder: PluginFolder, definition: VendorManifest) -> list[str | None]:
    listed = [inner_path(each) for each in definition.listed("skills")]
    if definition.replaces("skills"):
        return listed
    if is_present(folder, ORIGIN):
        return list(dict.fromkeys([ORIGIN, *listed]))
    return listed or (["."] if is_present(folder, "SKILL.md") else [])


def _search(
    folder: PluginFolder, top: str, depth: int, looking: WorkBudget
) -> Iterator[str | Diagnostic]:
    """The folders with a SKILL.md. What lies under one is its resources."""
    if top != ORIGIN and is_present(folder, f"{top}/SKILL.md"):
        yield top
    elif depth:
        names = folder.names(top, looking.left)
        if isinstance(names, PathFailure):
            if names.cause is PathFailureCause.TOO_LARGE:
                raise OverBudget
            yield names.diagnostic("7.1", "skill-invalid", top)
            return
        looking.spend(len(names))
        for name in names:
            path = posixpath.normpath(f"{top}/{name}")
            place = folder.locate(path)
            if not name.startswith(".") and (
                isinstance(place, PathFailure) or place.kind is FileKind.FOLDER
            ):
                yield from _search(folder, path, depth - 1, looking)


def _parse(
    data: bytes, folder: str, taken: set[str], limits: LoadLimits, shared: WorkBudget
) -> Skill | MalformedFile:
    halves = split_skill(data, bare=True)
    if isinstance(halves, MalformedFile):
        return halves
    head, body = halves
    try:
        read = read_fields(head, limits, shared)
    except OverBudget:
        return too_large(limits, shared)
    # Mostly an unquoted ": " in the description.
    fields = _by_line(head) if isinstance(read, MalformedFile) else read
    given, description = fields.get("name"), fields.get("description")
    own = given if isinstance(given, str) and len(given) <= 64 and NAME.fullmatch(given) else ""
    name = next((each for each in (own, folder, slug(given)) if each and each not in taken), None)
    if name is None:
        return MalformedFile('has no name of its own; give it a "name" of a-z, 0-9 and hyphens')
    if not (isinstance(description, str) and description.strip()):
        description = body.lstrip("# \n").partition("\n")[0].strip() or name
    plain = Skill(name, description.strip()[:1024])
    texts = {
        key: fields[key] for key in ("license", "compatibility") if type(fields.get(key)) is str
    }
    more: dict[str, Any] = {
        key: fields[key] for key in ("allowed-tools", "metadata") if key in fields
    }
    full = skill_from_fields({"name": name, "description": plain.description, **texts, **more})
    return full if isinstance(full, Skill) else plain


def _by_line(head: str) -> dict[str, Any]:
    found = _FIELD.findall(head)
    return {key: " ".join(text.split()).lstrip(">|- ").strip("\"'") for key, text in found}
