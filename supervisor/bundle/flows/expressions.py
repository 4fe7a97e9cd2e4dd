"""Check a flow's data paths, and the predicates and templates that hold them."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from supervisor.bundle.diagnostics import quote
from supervisor.bundle.flows.schemas import Missing, Schema, schema_at
from supervisor.bundle.flows.values import FlowIssue
from supervisor.bundle.limits import WorkBudget

_PATH = re.compile(r"[A-Za-z_][A-Za-z0-9_]*(?:\.[A-Za-z0-9_]+)*")
_MAX_DEPTH = 32
_MAX_PREDICATES = 256


class BadPath(Struct, frozen=True):
    """Why a data path can't be read."""

    message: str


class SchemaScope(Struct, frozen=True):
    """The schemas of the data that can be read at one place in a flow.

    `result_of` gives the schema of a node's result, or `Missing` if that isn't available here.
    """

    input: Schema
    state: Schema
    result_of: Callable[[str], Schema | Missing]
    budget: WorkBudget

    def resolve(self, written: str) -> Schema | BadPath:
        """Return the schema of the value at a data path, or why there is none."""
        self.budget.spend(4)
        path = unwrap_path(written)
        if not _PATH.fullmatch(path):
            return BadPath(f'{quote(path)} is not a path; join letters, digits and "_" with dots')
        root, *rest = path.split(".")
        roots = {"input": self.input, "state": self.state, "requestContext": None}
        schema: Schema | Missing
        if root in roots:
            schema = roots[root]
        elif root != "results" or not rest:
            return BadPath(f"start {quote(path)} with input, state, requestContext or results.NODE")
        elif isinstance(schema := self.result_of(rest.pop(0)), Missing):
            remedy = "name a collect, action or decide node that runs earlier"
            return BadPath(f"{quote(path)} is not available here; {remedy}")
        if isinstance(schema := schema_at(schema, rest, self.budget), Missing):
            return BadPath(f"{quote(path)} is not in the schema; declare or set it earlier")
        return schema

    def path_issues(self, written: str, code: str, at: str) -> Iterator[FlowIssue]:
        if isinstance(resolved := self.resolve(written), BadPath):
            yield FlowIssue(code, at, resolved.message)

    def predicate_issues(self, predicate: dict[str, Any], at: str) -> Iterator[FlowIssue]:
        paths = _predicate_paths(predicate, at)
        if paths is None:
            message = f"simplify this to at most {_MAX_PREDICATES} predicates, {_MAX_DEPTH} deep"
            yield FlowIssue("predicate-too-deep", at, message)
            return
        for place, path in paths:
            yield from self.path_issues(path, "invalid-predicate-reference", place)

    def template_issues(self, template: str, at: str) -> Iterator[FlowIssue]:
        """Check each `${path}`. A regex would take quadratic time on many unclosed openings."""
        if 0 <= template.find("{{") <= template.rfind("}}") - 2:
            yield FlowIssue("invalid-template", at, "write a placeholder as ${path}, not {{path}}")
        end = 0
        while (start := template.find("${", end)) >= 0 and (end := template.find("}", start)) >= 0:
            path = template[start + 2 : end].strip()
            yield from self.path_issues(path, "invalid-template", at)


def unwrap_path(path: str) -> str:
    """Strip the optional `${` and `}` from around a data path."""
    return path[2:-1].strip() if path.startswith("${") and path.endswith("}") else path


def _predicate_paths(predicate: dict[str, Any], at: str) -> list[tuple[str, str]] | None:
    """Return the place and text of each data path in a predicate, or None if it is too big."""
    paths, count = [], 0
    pending = [(predicate, at, 1)]
    while pending:
        part, place, depth = pending.pop()
        count += 1
        if depth > _MAX_DEPTH or count + len(part.get("args", ())) > _MAX_PREDICATES:
            return None
        if "path" in part:
            paths.append((f"{place}.path", part["path"]))
        for side in ("left", "right", "value"):
            if "path" in part.get(side, ()):
                paths.append((f"{place}.{side}.path", part[side]["path"]))
        if "arg" in part:
            pending.append((part["arg"], f"{place}.arg", depth + 1))
        for index, inner in reversed(list(enumerate(part.get("args", ())))):
            pending.append((inner, f"{place}.args.{index}", depth + 1))
    return paths
