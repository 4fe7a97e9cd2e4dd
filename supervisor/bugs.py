"""Log plugsup's own bugs, with a traceback that leaks no secret.

Code that catches an unexpected exception, so that one request or child fails and not the whole
process, passes it to `log_bug`. The record goes to the `logging` logger "plugsup". The commands
write that to their log; for an embedder, Python prints it on stderr unless it is configured.
"""

import logging
import traceback
from collections.abc import Callable, Iterator

from supervisor.text import printable

LOGGER = logging.getLogger("plugsup")
MAX_FRAMES = 30
MAX_EXCEPTIONS = 10


def log_bug(what: str, error: BaseException, mask: Callable[[str], str] | None = None) -> None:
    """Log that `what`, such as "an HTTP request", failed with an unexpected `error`.

    An exception's message may quote a secret, so it is logged only if `mask` is given to hide
    secrets. Its type and frames are always logged, and local variables never.
    """
    lines = [f"{what} failed with an unexpected error:"]
    for exception in _related(error):
        message = f": {exception}" if mask else ""
        lines.append(f"{type(exception).__name__}{message}")
        for frame in traceback.extract_tb(exception.__traceback__, -MAX_FRAMES):
            lines.append(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}')
    # Masked before `printable` cuts a line, or a part of a secret would be left.
    LOGGER.error("%s", "\n".join(printable(mask(line) if mask else line) for line in lines))


def _related(error: BaseException) -> Iterator[BaseException]:
    """The exception, its causes and the members of its groups, up to MAX_EXCEPTIONS in all.

    A cause that `raise ... from None` has hidden is left out, since it may quote a credential.
    """
    waiting = [error]
    for _ in range(MAX_EXCEPTIONS):
        if not waiting:
            return
        yield (exception := waiting.pop(0))
        cause = exception.__cause__ if exception.__suppress_context__ else exception.__context__
        if isinstance(exception, BaseExceptionGroup):
            waiting += exception.exceptions
        elif cause is not None:
            waiting.append(cause)
