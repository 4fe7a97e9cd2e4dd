"""Check that a document has the shape of a flow. The format is the table at the end of this file.

A *shape* is a function that checks one value, and returns its children that are still to be
checked, each as (key, value, shape). `shape_issue` walks them in a loop, so a deep document cannot
overflow the stack.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

from supervisor.bundle.diagnostics import quote
from supervisor.bundle.flows.values import FlowIssue, child_path

Child = tuple[str, Any, "Shape"]
Children = Iterable[Child]
Shape = Callable[[Any], Children]


class _ShapeError(Exception):
    """A value doesn't have the wanted shape. The argument says how to fix it."""


def shape_issue(document: object) -> FlowIssue | None:
    """Return the first place where a document departs from the format."""
    stack: list[tuple[str, Iterator[Child]]] = [("", iter([("", document, _FLOW)]))]
    while stack:
        _, unchecked = stack[-1]
        if (child := next(unchecked, None)) is None:
            stack.pop()
            continue
        key, value, shape = child
        try:
            if children := shape(value):
                stack.append((key, iter(children)))
        except _ShapeError as error:
            keys = [ancestor for ancestor, _ in stack] + [key]
            return FlowIssue("flow-schema-invalid", reduce(child_path, keys, ""), str(error))
    return None


def _leaf(wanted: str, fits: Callable[[Any], object]) -> Shape:
    """A value with no children to check. `wanted` describes what `fits` accepts."""

    def check(value: Any) -> Children:
        if not fits(value):
            raise _ShapeError(f"make this {wanted}")
        return ()

    return check


def _array(item: Shape, *, non_empty: bool = False) -> Shape:
    def check(value: Any) -> Children:
        if not isinstance(value, list) or (non_empty and not value):
            raise _ShapeError("make this a non-empty array" if non_empty else "make this an array")
        return ((str(index), member, item) for index, member in enumerate(value))

    return check


def _map(item: Shape) -> Shape:
    """An object with any keys, whose values all have one shape."""

    def check(value: Any) -> Children:
        _OBJECT(value)
        return ((key, member, item) for key, member in value.items())

    return check


def _record(required: dict[str, Shape], /, **optional: Shape) -> Shape:
    """An object with the `required` keys, any of the `optional` ones, and no others."""
    fields = required | optional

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


def _union_by_tag(tag: str, /, **variants: Shape) -> Shape:
    """One of several objects, told apart by the value of the key `tag`."""

    def check(value: Any) -> Children:
        _OBJECT(value)
        if not isinstance(value.get(tag), str) or value[tag] not in variants:
            raise _ShapeError(f'set "{tag}" to one of {", ".join(variants)}')
        return variants[value[tag]]({key: value[key] for key in value if key != tag})

    return check


def _union_by_key(otherwise: str = "", /, **variants: Shape) -> Shape:
    """One of several objects, told apart by which of the variants' keys is present.

    `otherwise` is for the message, and names what the caller accepts besides.
    """

    def check(value: Any) -> Children:
        present = [key for key in variants if isinstance(value, dict) and key in value]
        if len(present) != 1:
            raise _ShapeError(f"use {otherwise}an object with exactly one of {', '.join(variants)}")
        return variants[present[0]](value)

    return check


def _one_key_of(**shapes: Shape) -> Shape:
    """An object with exactly one key, which is one of these."""
    return _union_by_key(**{key: _record({key: shape}) for key, shape in shapes.items()})


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _transition(value: Any) -> Children:
    return () if value == "stay" else _TRANSITION(value)


def _predicate(value: Any) -> Children:
    """Refer to _PREDICATE late, since predicates nest."""
    return _PREDICATE(value)


_ANY = _leaf("any JSON", lambda value: True)
_OBJECT = _leaf("an object", lambda value: isinstance(value, dict))
_TEXT = _leaf("a string", lambda value: isinstance(value, str))
_WORD = _leaf("a non-empty string", lambda value: isinstance(value, str) and value)
_TRUE = _leaf("true, or leave it out", lambda value: value is True)
_NUMBER = _leaf("a number", _is_number)
_COUNT = _leaf("a positive integer", lambda n: _is_number(n) and n > 0 and n % 1 == 0)
_LITERAL = _leaf("a string, number, boolean or null", lambda v: not isinstance(v, list | dict))
_SEVERITY = _leaf('"blocking" or "advisory"', lambda value: value in ("blocking", "advisory"))

_TRANSITION = _union_by_key(
    '"stay", or ',
    goto=_record({"goto": _WORD}, data=_OBJECT),
    handoff=_record({"handoff": _WORD}, reason=_TEXT),
    escalate=_record({"escalate": _WORD}),
    end=_record({"end": _WORD}),
)
_OPERAND = _one_key_of(path=_WORD, literal=_LITERAL)
_BY_OPS = {
    "eq ne lt lte gt gte": _record({"left": _OPERAND, "right": _OPERAND}),
    "in notIn": _record({"value": _OPERAND, "set": _array(_LITERAL, non_empty=True)}),
    "exists notExists": _record({"path": _WORD}),
    "truthy falsy": _record({"value": _OPERAND}),
    "and or": _record({"args": _array(_predicate, non_empty=True)}),
    "not": _record({"arg": _predicate}),
}
_PREDICATE = _union_by_tag("op", **{op: _BY_OPS[ops] for ops in _BY_OPS for op in ops.split()})
_ROUTES = _array(_record({"when": _predicate, "to": _transition}, whenSource=_WORD))
_FLOW_LINK = _record({"flowId": _WORD, "cta": _WORD})
_CHOICE = _record({"id": _WORD, "label": _WORD}, description=_TEXT, url=_TEXT, flow=_FLOW_LINK)
_RESOLVER = _union_by_tag(
    "kind",
    enum_check=_record({"field": _WORD, "values": _array(_WORD, non_empty=True)}),
    range=_record({"field": _WORD}, min=_NUMBER, max=_NUMBER),
    jsonpath=_record({"field": _WORD, "path": _WORD}),
)
_REPLY_OPTIONS: dict[str, Shape] = {"instructions": _TEXT, "routes": _ROUTES, "next": _transition}
_REPLY = _union_by_key(
    generate=_record({"id": _WORD, "generate": _TRUE}, **_REPLY_OPTIONS),
    response=_record({"id": _WORD, "response": _record({"template": _WORD})}, **_REPLY_OPTIONS),
)
_COLLECT = _record(
    {"id": _WORD, "schema": _OBJECT},
    ask=_TEXT,
    instructions=_TEXT,
    required=_array(_WORD),
    verbatimFields=_array(_WORD),
    assign=_map(_TEXT),
    resolvers=_array(_RESOLVER),
    maxTurns=_COUNT,
    choices=_array(_CHOICE),
    next=_transition,
)
_ACTION = _record(
    {"id": _WORD, "tool": _WORD},
    args=_map(_one_key_of(value=_ANY, template=_WORD, path=_WORD)),
    bind=_WORD,
    approval=_TRUE,
    routes=_ROUTES,
    next=_transition,
)
_CONFIRM = _record({"onConfirm": _transition, "onDecline": _transition}, onAmbiguous=_transition)
_DECIDE = _record(
    {"id": _WORD},
    instructions=_TEXT,
    schema=_OBJECT,
    choices=_array(_CHOICE),
    routes=_ROUTES,
    otherwise=_transition,
    confirmGate=_CONFIRM,
)
_GATE_FIELDS = {"id": _WORD, "severity": _SEVERITY}
_GATE = _union_by_tag(
    "kind",
    predicate=_record({**_GATE_FIELDS, "when": _predicate}),
    judge=_record({**_GATE_FIELDS, "inputs": _array(_WORD, non_empty=True)}, rubric=_WORD),
)
_NODE = _union_by_tag("kind", reply=_REPLY, collect=_COLLECT, action=_ACTION, decide=_DECIDE)
_FLOW = _record(
    {"name": _WORD, "description": _TEXT, "start": _WORD, "nodes": _array(_NODE)},
    inputSchema=_OBJECT,
    outputSchema=_OBJECT,
    gates=_array(_GATE),
)
