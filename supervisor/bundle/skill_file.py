"""The `SKILL.md` format."""

import re
from collections.abc import Mapping
from typing import Any

import attrs

from supervisor.bundle.diagnostics import quote
from supervisor.bundle.documents import MalformedFile, decode
from supervisor.bundle.limits import LoadLimits, OverBudget, WorkBudget

_OPENING = re.compile(r"---[ \t]*\n")
_CLOSING = re.compile(r"\n---[ \t]*(?:\n|\Z)")
NAME = re.compile(r"[a-z0-9]+(?:-[a-z0-9]+)*")
# One tool, such as `Read` or `Bash(git add:*)`: a space inside parentheses doesn't end it.
_TOOL = re.compile(r"(?:\([^()]*\)|[^\s,])+")
_LENGTHS = {"name": 64, "description": 1024, "compatibility": 500, "license": None}


@attrs.frozen
class Skill:
    """A skill's frontmatter. The scalars in `metadata` are strings, or None."""

    name: str
    description: str
    license: str | None = None
    compatibility: str | None = None
    allowed_tools: tuple[str, ...] = ()
    metadata: Mapping[str, Any] = attrs.field(factory=dict, hash=False)


def split_skill(data: bytes, *, bare: bool = False) -> tuple[str, str] | MalformedFile:
    """Return the frontmatter and the body. With `bare`, a file may be all body."""
    text = decode(data)
    if isinstance(text, MalformedFile):
        return text
    text = text.replace("\r\n", "\n")
    if not (opening := _OPENING.match(text)):
        if bare:
            return "", text
        return MalformedFile('has no frontmatter; start it with "---", name, description and "---"')
    if not (closing := _CLOSING.search(text, opening.end() - 1)):
        return MalformedFile('never closes its frontmatter; end that with a "---" line')
    return text[opening.end() : closing.start() + 1], text[closing.end() :]


def parse_skill(
    data: bytes, folder: str, limits: LoadLimits, shared: WorkBudget
) -> Skill | MalformedFile:
    halves = split_skill(data)
    if isinstance(halves, MalformedFile):
        return halves
    try:
        fields = read_fields(halves[0], limits, shared)
    except OverBudget:
        return too_large(limits, shared)
    if isinstance(fields, MalformedFile):
        return fields
    return _text_fault(fields) or _name_fault(fields["name"], folder) or skill_from_fields(fields)


def read_fields(
    text: str, limits: LoadLimits, shared: WorkBudget
) -> dict[str, Any] | MalformedFile:
    """The frontmatter's fields that have a value. Raises `OverBudget`."""
    # Imported here so that a plugin without skills doesn't pay for importing yaml.
    from supervisor.bundle.frontmatter import parse_frontmatter

    fields = parse_frontmatter(text, limits.nesting, WorkBudget(limits.frontmatter_size, shared))
    if isinstance(fields, MalformedFile):
        return fields
    return {key: value for key, value in fields.items() if value is not None}


def too_large(limits: LoadLimits, shared: WorkBudget) -> MalformedFile:
    if not shared.left:
        return MalformedFile("takes the plugin past its total of frontmatter; split the plugin")
    return MalformedFile(
        f"has frontmatter over the size limit of {limits.frontmatter_size:,}, with aliases"
        " expanded; move the detail into the body"
    )


def _text_fault(fields: dict[str, Any]) -> MalformedFile | None:
    for key, limit in _LENGTHS.items():
        value = fields.get(key, "")
        if not isinstance(value, str):
            return MalformedFile(f'has a "{key}" that is not text; put it in quotes')
        length = len(value.strip())
        if not length and key in ("name", "description"):
            return MalformedFile(f'has no "{key}"; add one to its frontmatter')
        if limit and length > limit:
            return MalformedFile(f'has a "{key}" of {length:,} characters; shorten it to {limit:,}')
    return None


def _name_fault(name: str, folder: str) -> MalformedFile | None:
    if not NAME.fullmatch(name):
        return MalformedFile(
            f"has the name {quote(name)}; use a-z and 0-9, with single inner hyphens"
        )
    if name != folder:
        return MalformedFile(
            f"has the name {quote(name)}, unlike its folder; make the two the same"
        )
    return None


def skill_from_fields(fields: dict[str, Any]) -> Skill | MalformedFile:
    tools, metadata = fields.get("allowed-tools", []), fields.get("metadata", {})
    if isinstance(tools, str):
        tools = _TOOL.findall(tools)
    if not isinstance(tools, list) or not all(isinstance(tool, str) for tool in tools):
        return MalformedFile('has a bad "allowed-tools"; write the tool names with spaces between')
    if not isinstance(metadata, dict):
        return MalformedFile(
            'has a "metadata" that is not a mapping; write indented "key: value" lines'
        )
    return Skill(
        name=fields["name"],
        description=fields["description"].strip(),
        license=fields.get("license"),
        compatibility=fields.get("compatibility"),
        allowed_tools=tuple(tools),
        metadata=metadata,
    )
