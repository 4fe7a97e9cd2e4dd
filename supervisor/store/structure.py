"""Turn TOML's tables into attrs classes, strictly, with errors that name the key."""

import difflib
import functools
import re
from typing import Any, TypeVar, get_args

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn, override

from supervisor.quota import parse_size
from supervisor.settings import (
    GATE_PRIORITY,
    LAST_PRIORITY,
    Network,
    PluginSettings,
    Sandbox,
    SharingScope,
    ToolListMode,
    ToolRules,
)

T = TypeVar("T")

SIZES = ("memory", "temp", "disk")
SMALLEST_SIZE = 1024 * 1024


@functools.cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter(forbid_extra_keys=True)
    converter.register_structure_hook(int, _number)
    converter.register_structure_hook(float, _number)
    converter.register_structure_hook(bool, _flag)
    converter.register_structure_hook(str, _text)
    converter.register_structure_hook_func(lambda each: each == tuple[str, ...], _texts)
    converter.register_structure_hook_func(
        lambda each: each in (Sandbox, Network, SharingScope, ToolListMode), _choice
    )
    special: dict[str, Any] = dict.fromkeys(SIZES, override(struct_hook=_size))
    special |= {
        "priority": override(struct_hook=_priority),
        "options": override(struct_hook=_table),
    }
    converter.register_structure_hook(
        PluginSettings, make_dict_structure_fn(PluginSettings, converter, **special)
    )
    return converter


def structure(table: dict[str, Any], kind: type[T]) -> T:
    """Raises ValueError. An unknown key is an error: it may be a rule left unkept."""
    try:
        return _converter().structure(table, kind)
    except cattrs.BaseValidationError as faults:
        # A typo first: it may be the cause of the others.
        found = sorted(
            cattrs.transform_error(faults, format_exception=_explain),
            key=lambda each: not each.startswith("unknown key"),
        )
        what, _, where = found[0].rpartition(" @ $")
        where = re.sub(r"\['(.*?)'\]", r".\1", where).removeprefix(".")
        raise ValueError(f"{where}: {what}" if where else what) from None


def _explain(fault: BaseException, _: type | None) -> str:
    if isinstance(fault, cattrs.ForbiddenExtraKeysError):
        key = min(fault.extra_fields)
        keys = {name: name for name in attrs.fields_dict(fault.cl)}
        if fault.cl is PluginSettings:
            keys |= {name: f"tools.{name}" for name in attrs.fields_dict(ToolRules)}
        [nearest] = difflib.get_close_matches(key.lower(), keys, 1, 0)
        return f"unknown key {key}. The nearest valid one is {keys[nearest]}"
    return str(fault) if isinstance(fault, ValueError) else "expected a table"


def _number(value: Any, kind: type) -> Any:
    if type(value) not in (int, kind) or not 0 < value < 2**63:
        raise ValueError(f"expected a {'whole ' * (kind is int)}number above 0, not {value!r}")
    return value


def _size(value: object, _: object) -> int:
    size = parse_size(value) if isinstance(value, str) else value
    if type(size) is not int or not SMALLEST_SIZE <= size < 2**63:
        raise ValueError(f'expected a size of 1M or more, such as "512M" or "2G", not {value!r}')
    return size


def _priority(value: object, _: object) -> int:
    if type(value) is not int or not GATE_PRIORITY < value <= LAST_PRIORITY:
        raise ValueError(
            f"expected a whole number from {GATE_PRIORITY + 1} to {LAST_PRIORITY}, not {value!r}"
        )
    return value


def _table(value: object, _: object) -> object:
    if not isinstance(value, dict):
        raise ValueError("expected a table, in {braces}")
    return value


def _flag(value: object, _: type) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, not {value!r}")
    return value


def _text(value: object, _: type) -> str:
    if not isinstance(value, str):
        raise ValueError("expected a string, in quotes")  # The value may be a secret.
    if "\0" in value:
        raise ValueError("a string may not hold a NUL")
    return value


def _texts(value: object, _: type) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise ValueError("expected a list of strings, in [brackets]")
    return tuple(_text(each, str) for each in value)


def _choice(value: object, kind: type) -> object:
    if value not in get_args(kind):
        raise ValueError(f"expected one of {', '.join(get_args(kind))}, not {value!r}")
    return value
