"""The state of one message on its way to the server.

The transport learns from CURRENT_OUTGOING which message an HTTP request carries: the SDK does all
the work for a message in the context of the task that sent it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import trio

from supervisor.ipc import Id
from supervisor.remote.errors import ExchangeError


class OutgoingMessage:
    """One message for the server, over all its redirects and resumptions.

    Only a request has an `id`. It `is_over` once it is answered, has failed or is cancelled.
    """

    def __init__(self, id: Id | None = None, method: str = "", *, is_modern: bool = False) -> None:
        self.id, self.method, self.is_modern = id, method, is_modern
        self.redirects = 0
        self.is_over = False
        self._waiting = trio.CancelScope()

    def abandon(self) -> None:
        self.is_over = True
        self._waiting.cancel()

    @contextmanager
    def unless_abandoned(self) -> Iterator[None]:
        """Cut the block short with an `ExchangeError` if the message is abandoned.

        A legacy server leaves a cancelled call's response open, and so would the SDK.
        """
        if not self._waiting.cancel_called:
            with trio.CancelScope() as self._waiting:
                yield
                return
        raise ExchangeError("it was cancelled")


CURRENT_OUTGOING: ContextVar[OutgoingMessage | None] = ContextVar("outgoing", default=None)
