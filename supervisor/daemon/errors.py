"""Trio wraps whatever leaves a nursery in a group, which would be printed as a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

from supervisor.store import ConfigError


@contextmanager
def unwrap_expected_errors() -> Iterator[None]:
    """Raise an expected fault, such as a closed pipe or a port in use, as itself."""
    try:
        yield
    except ExceptionGroup as group:
        fault: Exception | None = group.subgroup((OSError, ConfigError))
        while isinstance(fault, ExceptionGroup):
            fault = fault.exceptions[0]
        raise fault or group from None
