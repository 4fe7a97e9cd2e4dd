"""Messages to JSON and back. Reading is strict about types, and ignores unknown members."""

import functools
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec import Raw

from supervisor.points.values import Json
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
    from cattrs.cols import homogenous_tuple_structure_factory

    converter = cattrs.Converter()
    converter.register_unstructure_hook(Json, lambda json: json.raw)
    converter.register_structure_hook(Json, lambda value, _: Json.of(value))
    for kind in _NAMES:
        converter.register_structure_hook(kind, _exactly)

    @converter.register_structure_hook_factory(lambda k: getattr(k, "__origin__", None) is tuple)
    def only_arrays(kind: Any) -> Any:
        # Or a string would pass for an array of its characters.
        members = homogenous_tuple_structure_factory(kind, converter)
        return lambda value, _: members(_exactly(value, list), kind)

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
