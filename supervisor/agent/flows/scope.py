"""Evaluate a flow's paths, templates and argument mappings against a run's values.

No value is ever changed in place. The state shares its parts with the input, the results and the
flow's definition, and the predicate `eq` compares containers by identity.

`MISSING` is the value of a path that leads nowhere, which is not the same as null.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from supervisor.bundle.flows.expressions import unwrap_path
from supervisor.bundle.limits import WorkBudget
from supervisor.settings import MIB

MISSING: Any = object()

MAX_SIZE = 2 * MIB
MAX_DEPTH = 200
VALUE_SIZE = 16  # What each member of a list or object counts for, in characters.


class FlowScope:
    """The values that a flow's expressions can see, by the first segment of their paths.

    The work of evaluating is charged to `budget`, so any method may raise `OverBudget`.
    """

    def __init__(self, roots: Mapping[str, Any], budget: WorkBudget) -> None:
        self.roots, self.budget = roots, budget

    def get(self, path: str) -> Any:
        """The value at a path, or `MISSING`. A root or a node's result that is null is missing."""
        segments = unwrap_path(path).split(".")
        value = follow_path(self.roots, segments)
        is_root = len(segments) == (2 if segments[0] == "results" else 1)
        return MISSING if value is None and is_root else value

    def render(self, template: str) -> str:
        """The template with each `${path}` replaced, in one pass."""
        parts, position = list[str](), 0
        while (start := template.find("${", position)) >= 0:
            if (end := template.find("}", start)) < 0:
                break
            text = _as_text(self.get(template[start + 2 : end].strip()))
            self.budget.spend(len(text))
            parts += template[position:start], text
            position = end + 1
        return "".join([*parts, template[position:]])

    def arguments(self, mapping: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """The arguments that an action's `args` give. One with a missing path is left out."""
        values = {name: self._argument(source) for name, source in mapping.items()}
        return {name: value for name, value in values.items() if value is not MISSING}

    def _argument(self, source: Mapping[str, Any]) -> Any:
        if "template" in source:
            return self.render(source["template"])
        if "path" in source:
            # An oddity of the flow format: a path in ${...} is valid here, and finds nothing.
            return MISSING if source["path"].startswith("${") else self.get(source["path"])
        return source["value"]


def follow_path(value: Any, segments: list[str]) -> Any:
    for segment in segments:
        if isinstance(value, Mapping):
            value = value.get(segment, MISSING)
        elif isinstance(value, list) and _is_index(segment, value):
            value = value[int(segment)]
        else:
            return MISSING
    return value


def with_value(state: dict[str, Any], path: str, value: Any, budget: WorkBudget) -> dict[str, Any]:
    """A copy of the state with the value at `path` set.

    Each container along the path is copied, and anything else there is replaced by an object.
    """
    top: dict[str, Any] = {"": state}
    parent: Any = top
    key: Any = ""
    for segment in unwrap_path(path).removeprefix("state.").split("."):
        inner = parent[key] if isinstance(parent, list) else parent.get(key)
        is_item = isinstance(inner, list) and _is_index(segment, inner)
        copy: Any = inner.copy() if is_item or isinstance(inner, dict) else {}
        budget.spend(VALUE_SIZE * (1 + len(copy)))
        parent[key] = copy
        parent, key = copy, int(segment) if is_item else segment
    parent[key] = value
    return dict(top[""])


def _as_text(value: object) -> str:
    if value is None or value is MISSING:
        return ""
    return value if isinstance(value, str) else compact_json(value)


def compact_json(value: object, *, sort_keys: bool = False) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys)


def digest_of(value: object, sort_keys: bool = False) -> str:
    return hashlib.sha256(compact_json(value, sort_keys=sort_keys).encode()).hexdigest()


def within_limits(value: object) -> bool:
    """Whether the value, written out as JSON, stays within MAX_SIZE and MAX_DEPTH.

    Shared parts can make the written value far larger than it is in memory.
    """
    room, level = MAX_SIZE, [value]
    for _ in range(MAX_DEPTH):
        inner: list[object] = []
        for item in level:
            if isinstance(item, dict):
                room -= VALUE_SIZE * len(item) + sum(map(len, item))
                inner += item.values()
            elif isinstance(item, list):
                room -= VALUE_SIZE * len(item)
                inner += item
            elif isinstance(item, str):
                room -= len(item)
            elif isinstance(item, int):
                room -= item.bit_length() // 3
            if room < 0:
                return False
        if not (level := inner):
            return True
    return False


def _is_index(segment: str, items: list[Any]) -> bool:
    return segment.isdecimal() and len(segment) < 10 and int(segment) < len(items)
