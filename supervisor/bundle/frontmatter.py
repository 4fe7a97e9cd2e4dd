"""YAML frontmatter to strings, lists and dicts.

Values are built from the parser's events, not by a YAML constructor. So nothing recurses, no tag
or merge key does anything, no scalar is converted (`name: 2048` and `version: 1.10` stay as
written), and an alias is charged for all that it stands for before anyone can walk it.
"""

from typing import Any

import attrs
import yaml

from supervisor.bundle.diagnostics import quote
from supervisor.bundle.documents import MalformedFile, is_encodable
from supervisor.bundle.limits import WorkBudget

# What a value costs beyond its text, so that a budget bounds the number of values too.
VALUE_SIZE = 32

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {None, "!"} | {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}


class _RefusedYamlError(Exception):
    """Valid YAML syntax that is still refused; the argument says why."""


@attrs.define
class _YamlNode:
    value: Any
    size: int = VALUE_SIZE
    depth: int = 0
    anchor: str | None = None
    key: str | None = None


def parse_frontmatter(
    text: str, nesting: int, budget: WorkBudget
) -> dict[str, Any] | MalformedFile:
    """Parse the text between the fences. Raises `OverBudget`."""
    budget.spend(len(text))
    # libyaml compares each directive with all those before it, ahead of any event we could count.
    if any(row.startswith("%TAG") for row in text.splitlines()):
        return MalformedFile("has a %TAG directive in its frontmatter; remove it")
    builder, line = _YamlBuilder(nesting, budget), 0
    try:
        for event in yaml.parse(text, Loader=_LOADER):
            line = event.start_mark.line if event.start_mark else line
            builder.take(event)
    except yaml.MarkedYAMLError as error:
        # An unclosed quote or bracket is only noticed at the end; where it opened is the news.
        marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
        line = next((mark.line for mark in marks if mark.line < text.count("\n")), line)
        remedy = 'quote any value that holds ": " or starts with punctuation, and indent by spaces'
        return _at(line, f"{error.problem}; {remedy}")
    except (yaml.YAMLError, ValueError, OverflowError):
        return MalformedFile("has a character that YAML forbids in its frontmatter; remove it")
    except _RefusedYamlError as error:
        return _at(line, str(error))
    if len(builder.documents) != 1 or not isinstance(builder.documents[0], dict):
        return MalformedFile('needs "name: ..." and "description: ..." lines in its frontmatter')
    return builder.documents[0]


def _at(line: int, problem: str) -> MalformedFile:
    # Marks count from 0, and from the line after the opening fence.
    return MalformedFile(f"has invalid YAML at line {line + 2}: {problem}")


class _YamlBuilder:
    def __init__(self, nesting: int, budget: WorkBudget) -> None:
        self.documents: list[Any] = []
        self._nesting = nesting
        self._budget = budget
        self._open: list[_YamlNode] = []
        self._anchors: dict[str, _YamlNode] = {}

    def take(self, event: Any) -> None:
        self._budget.spend(0 if isinstance(event, yaml.CollectionEndEvent) else VALUE_SIZE)
        if (tag := getattr(event, "tag", None)) not in _TAGS:
            raise _RefusedYamlError(f"the tag {quote(str(tag))} is not supported; remove it")
        if isinstance(event, yaml.ScalarEvent):
            self._finish(self._scalar(event))
        elif isinstance(event, yaml.AliasEvent):
            self._attach(self._alias(event.anchor))
        elif isinstance(event, yaml.CollectionStartEvent):
            self._allow_depth(1)
            empty: object = {} if isinstance(event, yaml.MappingStartEvent) else []
            self._open.append(_YamlNode(empty, depth=1, anchor=event.anchor))
        elif isinstance(event, yaml.CollectionEndEvent):
            self._finish(self._open.pop())

    def _scalar(self, event: Any) -> _YamlNode:
        if not is_encodable(event.value):
            raise _RefusedYamlError("an escape gives a lone surrogate; write the character itself")
        is_null = event.implicit[0] and event.value in _NULLS and not self._wants_key()
        size = VALUE_SIZE + len(event.value)
        return _YamlNode(None if is_null else event.value, size, anchor=event.anchor)

    def _alias(self, anchor: str | None) -> _YamlNode:
        # An anchor is only recorded once its value is complete, so no value can contain itself.
        if anchor not in self._anchors:
            raise _RefusedYamlError(
                'an alias names no finished anchor; quote a value that starts with "*"'
            )
        node = self._anchors[anchor]
        self._budget.spend(node.size)
        self._allow_depth(node.depth)
        return node

    def _allow_depth(self, more: int) -> None:
        if len(self._open) + more > self._nesting:
            raise _RefusedYamlError(f"it nests deeper than {self._nesting} levels; flatten it")

    def _wants_key(self) -> bool:
        if not self._open:
            return False
        return isinstance(self._open[-1].value, dict) and self._open[-1].key is None

    def _finish(self, node: _YamlNode) -> None:
        if node.anchor is not None:
            self._anchors[node.anchor] = node
        self._attach(node)

    def _attach(self, node: _YamlNode) -> None:
        if not self._open:
            self.documents.append(node.value)
            return
        parent = self._open[-1]
        parent.size += node.size
        parent.depth = max(parent.depth, node.depth + 1)
        if isinstance(parent.value, list):
            parent.value.append(node.value)
        elif parent.key is not None:
            parent.value[parent.key], parent.key = node.value, None
        elif not isinstance(node.value, str):
            raise _RefusedYamlError('a key is not text; quote a value that starts with "{" or "["')
        elif node.value in parent.value:
            raise _RefusedYamlError(f"the key {quote(node.value)} appears twice; keep one")
        else:
            parent.key = node.value
