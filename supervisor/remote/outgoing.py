"""One message on its way to the server, and what can go wrong with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import trio
from attrs import define, field

from supervisor.ipc import Id


class ExchangeError(Exception):
    """Fails one errand. Its text is ours: never a header's value, a query or a body."""


class ResponseCutError(ExchangeError):
    """The response ended early. A legacy stream may be resumed."""


class RemoteConnectionError(ExchangeError):
    """Ends the link."""


@define(eq=False)
class OutgoingMessage:
    # Only a request has one.
    id: Id | None = None
    method: str = ""
    is_modern: bool = False
    redirects: int = 0
    # Answered, failed or cancelled.
    is_over: bool = False
    _waiting: trio.CancelScope = field(factory=trio.CancelScope)

    def abandon(self) -> None:
        self.is_over = True
        self._waiting.cancel()

    @contextmanager
    def unless_abandoned(self) -> Iterator[None]:
        """A legacy server leaves a cancelled call's response open, and so would the SDK."""
        if not self._waiting.cancel_called:
            with trio.CancelScope() as self._waiting:
                yield
                return
        raise ExchangeError("it was cancelled")


# The SDK does all the work for a message in the context of the task that sent it.
CURRENT_OUTGOING: ContextVar[OutgoingMessage | None] = ContextVar("errand", default=None)
