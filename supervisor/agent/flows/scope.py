"""Paths, templates and mappings over a run's values. Pure.

No value is changed in place: the state shares its parts with the input, the results and the
definition, and `eq` can tell.
"""

import json
from collections.abc import Mapping
from typing import Any

from attrs import field, frozen

from supervisor.bundle.flows.expressions import unwrap_path
from supervisor.bundle.limits import WorkBudget

MISSING: Any = object()

MAX_SIZE = 2 * 1024 * 1024
MAX_DEPTH = 200
VALUE_SIZE = 16
# For one visit to a node: characters written or searched, and members copied.
NODE_WORK = 16 * 1024 * 1024


@frozen
class FlowScope:
    """Its methods raise `OverBudget`."""

    roots: Mapping[str, Any]
    budget: WorkBudget = field(factory=lambda: WorkBudget(NODE_WORK))

    def get(self, path: str) -> Any:
        segments = unwrap_path(path).split(".")
        value = follow_path(self.roots, segments)
        is_whole = len(segments) == (2 if segments[0] == "results" else 1)
        return MISSING if value is None and is_whole else value

    def render(self, template: str) -> str:
        parts, done = list[str](), 0
        while (start := template.find("${", done)) >= 0 and (end := template.find("}", start)) >= 0:
            text = as_text(self.get(template[start + 2 : end].strip()))
            self.budget.spend(len(text))
            parts += template[done:start], text
            done = end + 1
        return "".join([*parts, template[done:]])

    def arguments(self, mapping: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """One whose path is missing is left out."""
        found = {name: self._argument(source) for name, source in mapping.items()}
        return {name: value for name, value in found.items() if value is not MISSING}

    def _argument(self, source: Mapping[str, Any]) -> Any:
        if "template" in source:
            return self.render(source["template"])
        if "path" in source:
            # The format's own oddity: here a wrapped path is valid, and finds nothing.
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


def with_value(
    state: dict[str, Any], path: str, value: object, budget: WorkBudget
) -> dict[str, Any]:
    """A copy of the state with a path set. What is on the way is copied, or made an object."""
    top: dict[str, Any] = {"": state}
    holder: Any = top
    key: Any = ""
    for segment in unwrap_path(path).removeprefix("state.").split("."):
        inner = holder[key] if isinstance(holder, list) else holder.get(key)
        is_item = isinstance(inner, list) and _is_index(segment, inner)
        copy: Any = inner.copy() if is_item or isinstance(inner, dict) else {}
        budget.spend(VALUE_SIZE * (1 + len(copy)))
        holder[key] = copy
        holder, key = copy, int(segment) if is_item else segment
    holder[key] = value
    return dict(top[""])


def as_text(value: object) -> str:
    if value is None or value is MISSING:
        return ""
    return value if isinstance(value, str) else compact_json(value)


def compact_json(value: object, *, sort_keys: bool = False) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys)


def within_limits(value: object) -> bool:
    """Whether it can be written out. Shared parts may make that far more than it is in memory."""
    left, level = MAX_SIZE, [value]
    for _ in range(MAX_DEPTH):
        inner: list[object] = []
        for each in level:
            if isinstance(each, dict):
                left -= VALUE_SIZE * len(each) + sum(map(len, each))
                inner += each.values()
            elif isinstance(each, list):
                left -= VALUE_SIZE * len(each)
                inner += each
            elif isinstance(each, str):
                left -= len(each)
            elif isinstance(each, int):
                left -= each.bit_length() // 3
            if left < 0:
                return False
        if not (level := inner):
            return True
    return False


def _is_index(segment: str, items: list[Any]) -> bool:
    return segment.isdecimal() and len(segment) < 10 and int(segment) < len(items)
