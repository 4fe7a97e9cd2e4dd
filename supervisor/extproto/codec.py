"""Messages to JSON and back. Reading is strict about types, and ignores unknown members."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, get_args, get_origin

import msgspec
from msgspec import Raw

from supervisor.extproto.values import Json
from supervisor.text import has_more_values

if TYPE_CHECKING:
    import cattrs

T = TypeVar("T")

# Each costs time and memory on the event loop.
MAX_VALUES = 100_000
_NAMES = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}


def unstructure(message: object) -> Any:
    """Something that msgspec encodes."""
    return _converter().unstructure(message)


def structure(found: object, kind: type[T]) -> T:
    """Raises ValueError, which names the member at fault."""
    import cattrs

    if not isinstance(found, dict):
        raise ValueError("expected an object")
    try:
        return _converter().structure(found, kind)
    except cattrs.BaseValidationError as faults:
        raise ValueError(cattrs.transform_error(faults, format_exception=_explain)[0]) from None


def decode(raw: Raw) -> dict[str, Any]:
    """Null counts as an empty object. Raises ValueError."""
    if has_more_values(bytes(raw), MAX_VALUES):
        raise ValueError(f"it holds more than {MAX_VALUES} values")
    members: dict[str, Any] | None = _OBJECT.decode(raw)
    return members or {}


_OBJECT = msgspec.json.Decoder(dict[str, Any] | None)


@functools.cache
def _converter() -> "cattrs.Converter":
    import cattrs  # It is slow to import, and most kernels have no extension.

    converter = cattrs.Converter()
    converter.register_unstructure_hook(Json, lambda json: json.raw)
    converter.register_structure_hook(Json, lambda value, _: Json.of(value))
    for kind in _NAMES:
        converter.register_structure_hook(kind, _exactly)

    def each(members: Iterable[tuple[Any, Any]], kind: Any) -> Iterator[Any]:
        """cattrs would go on to raise for every member at fault, which takes seconds."""
        hook = converter.get_structure_hook(kind)
        for place, member in members:
            try:
                yield hook(member, kind)
            except Exception as fault:
                fault.add_note(cattrs.IterableValidationNote("", place, kind))
                raise cattrs.IterableValidationError("", [fault], kind) from None

    def array(value: Any, kind: Any) -> tuple[Any, ...]:
        # Only a list, or a string would pass for an array of its characters.
        return tuple(each(enumerate(_exactly(value, list)), get_args(kind)[0]))

    def mapping(value: Any, kind: Any) -> dict[str, Any]:
        keys = [_exactly(key, str) for key, _ in value.items()]
        return dict(zip(keys, each(value.items(), get_args(kind)[1]), strict=True))

    def is_a(origin: object) -> Callable[[Any], bool]:
        return lambda kind: get_origin(kind) is origin

    converter.register_structure_hook_func(is_a(tuple), array)
    converter.register_structure_hook_func(is_a(dict), mapping)
    return converter


def _exactly(value: Any, kind: type) -> Any:
    if type(value) is kind or (kind is float and type(value) is int):
        if type(value) is int and abs(value) >= 2**63:
            raise ValueError("the number is too large")
        return value
    raise ValueError(f"expected {_NAMES.get(kind, 'an array')}")


def _explain(fault: BaseException, _: type | None) -> str:
    if isinstance(fault, KeyError):
        return "a required member is missing"
    return str(fault) if isinstance(fault, ValueError) else "expected an object"
