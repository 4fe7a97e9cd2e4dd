"""Fuzz the extension protocol: read what an extension sends as each kind of message in turn."""

import json
import typing

import attrs
import msgspec

from supervisor.extproto import codec, methods
from supervisor.extproto.values import Json

KINDS = [
    methods.INITIALIZE.result_type,
    methods.BEGIN_RUN.result_type,
    methods.HAND_OVER_STATE.params_type,
]
KINDS += [method.result_type for method in methods.POINTS.values()]
KINDS += [method.params_type for method in methods.SERVICES.values()]
KINDS = list(dict.fromkeys(KINDS))
EXAMPLES = {str: "a", int: 1, float: 1.5, bool: True, Json: {"k": [1]}, typing.Any: 1}


def _example(kind):
    if kind in EXAMPLES:
        return EXAMPLES[kind]
    if attrs.has(kind):
        return {name: _example(hint) for name, hint in typing.get_type_hints(kind).items()}
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return inner[0]
    if origin is tuple:
        return [_example(inner[0])]
    return {"k": _example(inner[1])} if inner[0] is str and origin is dict else _example(inner[0])


SEEDS = [json.dumps(_example(kind)).encode() for kind in KINDS]
WORDS = ["null", "[[[", "9" * 20]


def check(data):
    try:
        members = codec.decode(msgspec.Raw(data))
    except ValueError:
        return False
    except RecursionError:
        assert data.count(b"[") + data.count(b"{") > 500  # The framer lets none so deep through.
        return False
    for kind in KINDS:
        try:
            message = codec.structure(members, kind)
        except ValueError:
            continue
        assert _has_type(message, kind)
        again = codec.decode(msgspec.Raw(msgspec.json.encode(codec.unstructure(message))))
        assert codec.structure(again, kind) == message
    return True


def _has_type(value, kind):
    """Whether `value` has the annotated type `kind`, all the way down."""
    if kind is typing.Any:
        return True
    if kind is not Json and attrs.has(kind):
        fields = attrs.fields(attrs.resolve_types(kind))
        return type(value) is kind and all(
            _has_type(getattr(value, f.name), f.type) for f in fields
        )
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is None:
        return type(value) is kind or (kind, type(value)) == (float, int)
    if origin is typing.Literal:
        return any(value == choice and type(value) is type(choice) for choice in inner)
    if origin is tuple:
        return type(value) is tuple and all(_has_type(element, inner[0]) for element in value)
    if origin is dict:
        return type(value) is dict and all(_has_type(member, inner[1]) for member in value.values())
    return any(_has_type(value, option) for option in inner)
