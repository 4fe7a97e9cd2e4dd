"""Parse a skill's YAML frontmatter, which is untrusted, to strings, lists and dicts.

`parse_frontmatter` builds values from the parser's events, not with a YAML constructor. So nothing
recurses, no tag or merge key does anything, and no scalar is converted (`name: 2048` and
`version: 1.10` stay as written). An alias is charged to the budget for all that it stands for,
before anyone can walk it.

`typed_frontmatter` reads accepted frontmatter again, with numbers and booleans, for MCP clients.
"""

import math
import re
from typing import Any

import yaml
from msgspec import Struct

from supervisor.bundle.containment import BadFile
from supervisor.bundle.diagnostics import quote
from supervisor.bundle.documents import is_encodable
from supervisor.bundle.limits import WorkBudget

# What a value costs beyond its text, so that a budget bounds the number of values too.
VALUE_SIZE = 32

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_TAGS = {None, "!"} | {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = ("true", "True", "TRUE", "false", "False", "FALSE")
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}|(?P<prefixed>0o[0-7]{1,100}|0x[0-9a-fA-F]{1,100})")
_FLOAT = re.compile(r"[-+]?(?:[0-9]{1,100}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


class _RefusedYaml(Exception):
    """The YAML is valid, but uses something that we refuse. The argument says what."""


class _YamlNode(Struct):
    """A value being built, with its size and depth when its aliases are expanded.

    In a mapping, `key` is the key that has been read and still waits for its value.
    """

    value: Any
    size: int = VALUE_SIZE
    depth: int = 0
    anchor: str | None = None
    key: str | None = None


def parse_frontmatter(text: str, nesting: int, budget: WorkBudget) -> dict[str, Any] | BadFile:
    """Parse the text between the two "---" lines. Raises `OverBudget`."""
    budget.spend(len(text))
    # libyaml compares each directive with all those before it, ahead of any event we could count.
    if any(row.startswith("%TAG") for row in text.splitlines()):
        return BadFile("has a %TAG directive in its frontmatter; remove it")
    builder, line = _YamlBuilder(nesting, budget), 0
    try:
        for event in yaml.parse(text, Loader=_LOADER):
            line = event.start_mark.line if event.start_mark else line
            builder.feed(event)
    except yaml.MarkedYAMLError as error:
        # An unclosed quote or bracket is only noticed at the end, so report where it was opened.
        marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
        line = next((mark.line for mark in marks if mark.line < text.count("\n")), line)
        remedy = 'quote any value that holds ": " or starts with punctuation, and indent by spaces'
        return _invalid_at(line, f"{error.problem}; {remedy}")
    except (yaml.YAMLError, ValueError, OverflowError):
        return BadFile("has a character that YAML forbids in its frontmatter; remove it")
    except _RefusedYaml as error:
        return _invalid_at(line, str(error))
    if len(builder.documents) != 1 or not isinstance(builder.documents[0], dict):
        return BadFile('needs "name: ..." and "description: ..." lines in its frontmatter')
    return builder.documents[0]


def _invalid_at(line: int, reason: str) -> BadFile:
    """Report at a line of the parser's, which counts from 0 and from after the opening "---"."""
    return BadFile(f"has invalid YAML at line {line + 2}: {reason}")


class _YamlBuilder:
    """Builds `documents` from the parser's events, with a stack of the collections still open."""

    def __init__(self, nesting: int, budget: WorkBudget) -> None:
        self.documents: list[Any] = []
        self._nesting = nesting
        self._budget = budget
        self._stack: list[_YamlNode] = []
        self._anchors: dict[str, _YamlNode] = {}

    def feed(self, event: Any) -> None:
        self._budget.spend(0 if isinstance(event, yaml.CollectionEndEvent) else VALUE_SIZE)
        if (tag := getattr(event, "tag", None)) not in _TAGS:
            raise _RefusedYaml(f"the tag {quote(str(tag))} is not supported; remove it")
        if isinstance(event, yaml.ScalarEvent):
            self._attach(self._scalar(event))
        elif isinstance(event, yaml.AliasEvent):
            self._attach(self._alias(event.anchor))
        elif isinstance(event, yaml.CollectionStartEvent):
            self._check_depth(1)
            empty: object = {} if isinstance(event, yaml.MappingStartEvent) else []
            self._stack.append(_YamlNode(empty, depth=1, anchor=event.anchor))
        elif isinstance(event, yaml.CollectionEndEvent):
            self._attach(self._stack.pop())

    def _scalar(self, event: Any) -> _YamlNode:
        if not is_encodable(event.value):
            raise _RefusedYaml("an escape gives a lone surrogate; write the character itself")
        is_plain, _ = event.implicit
        value = None if is_plain and event.value in _NULLS and not self._at_key() else event.value
        return _YamlNode(value, size=VALUE_SIZE + len(event.value), anchor=event.anchor)

    def _alias(self, anchor: str | None) -> _YamlNode:
        """Look an anchor up. It is only recorded once complete, so no value can contain itself."""
        if anchor not in self._anchors:
            raise _RefusedYaml('an alias names no finished anchor; quote a value starting with "*"')
        node = self._anchors[anchor]
        self._budget.spend(node.size)
        self._check_depth(node.depth)
        return node

    def _check_depth(self, added_depth: int) -> None:
        if len(self._stack) + added_depth > self._nesting:
            raise _RefusedYaml(f"it nests deeper than {self._nesting} levels; flatten it")

    def _at_key(self) -> bool:
        """Whether the next value will be a key of a mapping."""
        parent = self._stack[-1] if self._stack else None
        return parent is not None and isinstance(parent.value, dict) and parent.key is None

    def _attach(self, node: _YamlNode) -> None:
        """Add a complete value to the innermost open collection, as an item, a key or a value."""
        if node.anchor is not None:
            self._anchors[node.anchor] = node
        if not self._stack:
            self.documents.append(node.value)
            return
        parent = self._stack[-1]
        parent.size += node.size
        parent.depth = max(parent.depth, node.depth + 1)
        if isinstance(parent.value, list):
            parent.value.append(node.value)
        elif parent.key is not None:
            parent.value[parent.key], parent.key = node.value, None
        elif not isinstance(node.value, str):
            raise _RefusedYaml('a key is not text; quote a value that starts with "{" or "["')
        elif node.value in parent.value:
            raise _RefusedYaml(f"the key {quote(node.value)} appears twice; keep one")
        else:
            parent.key = node.value


def typed_frontmatter(text: str) -> Any:
    """Return frontmatter with its scalars typed by YAML 1.2's core schema, as other hosts read it.

    This recurses, so it is only for text that `parse_frontmatter` has accepted, which bounds the
    depth and the aliases.
    """
    try:
        root = yaml.compose(text, Loader=_LOADER)
    except yaml.YAMLError:  # An anchor that is defined twice.
        return {}
    return _typed_value(root) if root else {}


def _typed_value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key.value: _typed_value(member) for key, member in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_typed_value(member) for member in node.value]
    text = node.value
    if getattr(node, "style", None):  # Quoted, or a block.
        return text
    if integer := _INTEGER.fullmatch(text):
        return int(text, 0 if integer["prefixed"] else 10)
    if _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    if text in _BOOLEANS:
        return text.lower() == "true"
    return None if text in _NULLS else text
