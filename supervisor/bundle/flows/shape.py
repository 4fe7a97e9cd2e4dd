"""The flow format as a table of shapes.

A shape looks at one value and yields the children still to be checked, so a deep document costs
no stack.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from supervisor.bundle.diagnostics import quote
from supervisor.bundle.flows.issues import FlowIssue, child_path

Children = Iterable[tuple[str, Any, "Shape"]]
Shape = Callable[[Any], Children]


class _ShapeError(Exception):
    """The value doesn't have the shape; the argument says what to do."""


def shape_issue(document: object) -> FlowIssue | None:
    """Return the first place where a document departs from the format."""
    pending: list[tuple[str, Iterator[tuple[str, Any, Shape]]]] = [
        ("", iter([("", document, _FLOW)]))
    ]
    while pending:
        if (child := next(pending[-1][1], None)) is None:
            pending.pop()
            continue
        key, value, shape = child
        try:
            if children := shape(value):
                pending.append((key, iter(children)))
        except _ShapeError as misfit:
            path = ""
            for step in [*(step for step, _ in pending), key]:
                path = child_path(path, step)
            return FlowIssue("flow-schema-invalid", path, str(misfit))
    return None


def _leaf(wanted: str, fits: Callable[[Any], object]) -> Shape:
    def check(value: Any) -> Children:
        if not fits(value):
            raise _ShapeError(f"make this {wanted}")
        return ()

    return check


def _array(item: Shape, *, filled: bool = False) -> Shape:
    def check(value: Any) -> Children:
        if not isinstance(value, list) or (filled and not value):
            raise _ShapeError("make this a non-empty array" if filled else "make this an array")
        return ((str(index), member, item) for index, member in enumerate(value))

    return check


def _map(item: Shape) -> Shape:
    def check(value: Any) -> Children:
        _OBJECT(value)
        return ((key, member, item) for key, member in value.items())

    return check


def _record(required: dict[str, Shape], optional: dict[str, Shape] | None = None) -> Shape:
    fields = required | (optional or {})

    def check(value: Any) -> Children:
        _OBJECT(value)
        for key in required:
            if key not in value:
                raise _ShapeError(f'add the missing "{key}"')
        for key in value:
            if key not in fields:
                raise _ShapeError(f"remove {quote(key)}; the keys here are {', '.join(fields)}")
        return ((key, member, fields[key]) for key, member in value.items())

    return check


def _tagged(tag: str, variants: dict[str, Shape]) -> Shape:
    """A union told apart by the value of one key."""

    def check(value: Any) -> Children:
        _OBJECT(value)
        if not isinstance(value.get(tag), str) or value[tag] not in variants:
            raise _ShapeError(f'set "{tag}" to one of {", ".join(variants)}')
        return variants[value[tag]]({key: value[key] for key in value if key != tag})

    return check


def _keyed(variants: dict[str, Shape], otherwise: str = "") -> Shape:
    """A union told apart by which one of some keys is present."""

    def check(value: Any) -> Children:
        present = [key for key in variants if isinstance(value, dict) and key in value]
        if len(present) != 1:
            raise _ShapeError(f"use {otherwise}an object with exactly one of {', '.join(variants)}")
        return variants[present[0]](value)

    return check


def _single(**shapes: Shape) -> Shape:
    return _keyed({key: _record({key: shape}) for key, shape in shapes.items()})


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _transition(value: Any) -> Children:
    return () if value == "stay" else _MOVE(value)


def _predicate(value: Any) -> Children:
    return _PREDICATE(value)


_ANY = _leaf("any JSON", lambda value: True)
_OBJECT = _leaf("an object", lambda value: isinstance(value, dict))
_TEXT = _leaf("a string", lambda value: isinstance(value, str))
_WORD = _leaf("a non-empty string", lambda value: isinstance(value, str) and value)
_TRUE = _leaf("true, or leave it out", lambda value: value is True)
_NUMBER = _leaf("a number", _is_number)
_COUNT = _leaf(
    "a positive integer", lambda value: _is_number(value) and value > 0 and not value % 1
)
_LITERAL = _leaf(
    "a string, number, boolean or null", lambda value: not isinstance(value, list | dict)
)
_SEVERITY = _leaf('"blocking" or "advisory"', lambda value: value in ("blocking", "advisory"))

_MOVE = _keyed(
    {
        "goto": _record({"goto": _WORD}, {"data": _OBJECT}),
        "handoff": _record({"handoff": _WORD}, {"reason": _TEXT}),
        "escalate": _record({"escalate": _WORD}),
        "end": _record({"end": _WORD}),
    },
    otherwise='"stay", or ',
)
_OPERAND = _single(path=_WORD, literal=_LITERAL)
_PREDICATE = _tagged(
    "op",
    {
        op: shape
        for ops, shape in {
            "eq ne lt lte gt gte": _record({"left": _OPERAND, "right": _OPERAND}),
            "in notIn": _record({"value": _OPERAND, "set": _array(_LITERAL, filled=True)}),
            "exists notExists": _record({"path": _WORD}),
            "truthy falsy": _record({"value": _OPERAND}),
            "and or": _record({"args": _array(_predicate, filled=True)}),
            "not": _record({"arg": _predicate}),
        }.items()
        for op in ops.split()
    },
)
_ROUTES = _array(_record({"when": _predicate, "to": _transition}, {"whenSource": _WORD}))
_CHOICES = _array(
    _record(
        {"id": _WORD, "label": _WORD},
        {"description": _TEXT, "url": _TEXT, "flow": _record({"flowId": _WORD, "cta": _WORD})},
    )
)
_RESOLVER = _tagged(
    "kind",
    {
        "enum_check": _record({"field": _WORD, "values": _array(_WORD, filled=True)}),
        "range": _record({"field": _WORD}, {"min": _NUMBER, "max": _NUMBER}),
        "jsonpath": _record({"field": _WORD, "path": _WORD}),
    },
)
_REPLY_OPTIONS: dict[str, Shape] = {"instructions": _TEXT, "routes": _ROUTES, "next": _transition}
_REPLY = _keyed(
    {
        "generate": _record({"id": _WORD, "generate": _TRUE}, _REPLY_OPTIONS),
        "response": _record(
            {"id": _WORD, "response": _record({"template": _WORD})}, _REPLY_OPTIONS
        ),
    }
)
_COLLECT = _record(
    {"id": _WORD, "schema": _OBJECT},
    {
        "ask": _TEXT,
        "instructions": _TEXT,
        "required": _array(_WORD),
        "verbatimFields": _array(_WORD),
        "assign": _map(_TEXT),
        "resolvers": _array(_RESOLVER),
        "maxTurns": _COUNT,
        "choices": _CHOICES,
        "next": _transition,
    },
)
_ACTION = _record(
    {"id": _WORD, "tool": _WORD},
    {
        "args": _map(_single(value=_ANY, template=_WORD, path=_WORD)),
        "bind": _WORD,
        "approval": _TRUE,
        "routes": _ROUTES,
        "next": _transition,
    },
)
_DECIDE = _record(
    {"id": _WORD},
    {
        "instructions": _TEXT,
        "schema": _OBJECT,
        "choices": _CHOICES,
        "routes": _ROUTES,
        "otherwise": _transition,
        "confirmGate": _record(
            {"onConfirm": _transition, "onDecline": _transition}, {"onAmbiguous": _transition}
        ),
    },
)
_GATE = _tagged(
    "kind",
    {
        "predicate": _record({"id": _WORD, "severity": _SEVERITY, "when": _predicate}),
        "judge": _record(
            {"id": _WORD, "severity": _SEVERITY, "inputs": _array(_WORD, filled=True)},
            {"rubric": _WORD},
        ),
    },
)
_NODE = _tagged(
    "kind", {"reply": _REPLY, "collect": _COLLECT, "action": _ACTION, "decide": _DECIDE}
)
_FLOW = _record(
    {"name": _WORD, "description": _TEXT, "start": _WORD, "nodes": _array(_NODE)},
    {"inputSchema": _OBJECT, "outputSchema": _OBJECT, "gates": _array(_GATE)},
)
