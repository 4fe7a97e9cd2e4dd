"""The ways in which an exchange with a remote server can fail."""


class ExchangeError(Exception):
    """One HTTP exchange failed. The text never quotes a header's value, a query or a body."""


class ResponseCutError(ExchangeError):
    """The response ended early. A legacy stream may be resumed."""


class RemoteConnectionError(ExchangeError):
    """A failure that ends the whole connection, as a crash ends a process."""
