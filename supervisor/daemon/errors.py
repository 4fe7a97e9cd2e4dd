"""Take an expected error out of trio's exception groups, which would print as a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

from supervisor.store import ConfigError


@contextmanager
def unwrap_expected_errors() -> Iterator[None]:
    """Raise an expected error, such as a closed pipe or a port in use, as itself."""
    try:
        yield
    except ExceptionGroup as group:
        error: Exception | None = group.subgroup((OSError, ConfigError))
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error or group from None
