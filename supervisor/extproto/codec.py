"""Convert the protocol's messages to and from JSON.

Reading is strict about types, since extensions are untrusted, and ignores unknown members.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, get_args, get_origin

import msgspec

from supervisor.extproto.values import Json
from supervisor.text import has_more_values

if TYPE_CHECKING:
    import cattrs

T = TypeVar("T")

# Each value of a message costs time and memory on the event loop.
MAX_VALUES = 100_000
_SCALAR_NAMES = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}
_OBJECT_DECODER = msgspec.json.Decoder(dict[str, Any] | None)


def unstructure(message: object) -> Any:
    """Turn a message into plain values that msgspec can encode."""
    return _converter().unstructure(message)


def structure(members: object, message_type: type[T]) -> T:
    """Build a message from decoded JSON. Raises ValueError, which names the first bad member."""
    import cattrs

    if not isinstance(members, dict):
        raise ValueError("expected an object")
    try:
        return _converter().structure(members, message_type)
    except cattrs.BaseValidationError as errors:
        raise ValueError(cattrs.transform_error(errors, format_exception=_explain)[0]) from None


def decode(raw: msgspec.Raw) -> dict[str, Any]:
    """Decode a JSON object, where null counts as an empty one. Raises ValueError."""
    if has_more_values(bytes(raw), MAX_VALUES):
        raise ValueError(f"it holds more than {MAX_VALUES} values")
    return _OBJECT_DECODER.decode(raw) or {}


@functools.cache
def _converter() -> "cattrs.Converter":
    """Build the converter on first use: cattrs is slow to import, and most kernels need none."""
    import cattrs

    def structure_members(members: Iterable[tuple[Any, Any]], member_type: Any) -> Iterator[Any]:
        """Stop at the first bad member. cattrs would raise for all of them, which takes seconds."""
        hook = converter.get_structure_hook(member_type)
        for key, member in members:
            try:
                yield hook(member, member_type)
            except Exception as error:
                error.add_note(cattrs.IterableValidationNote("", key, member_type))
                raise cattrs.IterableValidationError("", [error], member_type) from None

    def structure_tuple(value: Any, hint: Any) -> tuple[Any, ...]:
        """Take only a list, or a string would pass for an array of its characters."""
        return tuple(structure_members(enumerate(_require_type(value, list)), get_args(hint)[0]))

    def structure_dict(value: Any, hint: Any) -> dict[str, Any]:
        keys = [_require_type(key, str) for key, _ in value.items()]
        return dict(zip(keys, structure_members(value.items(), get_args(hint)[1]), strict=True))

    converter = cattrs.Converter()
    converter.register_unstructure_hook(Json, lambda json: json.raw)
    converter.register_structure_hook(Json, lambda value, _: Json.of(value))
    for scalar_type in _SCALAR_NAMES:
        converter.register_structure_hook(scalar_type, _require_type)
    converter.register_structure_hook_func(lambda hint: _is_a(hint, tuple), structure_tuple)
    converter.register_structure_hook_func(lambda hint: _is_a(hint, dict), structure_dict)
    return converter


def _is_a(hint: Any, container: type) -> bool:
    return get_origin(hint) is container


def _require_type(value: Any, expected: type) -> Any:
    """Return `value` if it has just that type, or is an int for a float. cattrs would coerce it."""
    if type(value) is expected or (expected is float and type(value) is int):
        if type(value) is int and abs(value) >= 2**63:
            raise ValueError("the number is too large")
        return value
    raise ValueError(f"expected {_SCALAR_NAMES.get(expected, 'an array')}")


def _explain(error: BaseException, _: type | None) -> str:
    if isinstance(error, KeyError):
        return "a required member is missing"
    return str(error) if isinstance(error, ValueError) else "expected an object"
