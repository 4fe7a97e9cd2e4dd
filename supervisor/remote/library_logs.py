"""Keep the libraries' log records, which quote URLs and headers, from being made for a link."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LOGGERS = (
    "mcp.client.streamable_http",
    "mcp.client.sse",
    "mcp.client.oauth",
    "httpx2",
    "httpcore2.connection",
    "httpcore2.http11",
)
# By context, since a program that embeds us may use the same libraries and want their logs.
_SILENT = ContextVar("silent", default=False)


def _may_speak(_: logging.LogRecord) -> bool:
    return not _SILENT.get()


@contextmanager
def mute_library_logs() -> Iterator[None]:
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_may_speak)
    token = _SILENT.set(True)
    try:
        yield
    finally:
        _SILENT.reset(token)
