"""A server reached over HTTP, made to look like a process. It knows no kernel and no config.

    kernel -> pipe -> Relay -> the SDK's transport -> Screen -> Dialer -> server
    kernel <- pipe <- Inbox <------------------------ Screen <----------- server

The SDK keeps the session, the standing stream, resumption and cancellation. It never sees what
a server says: its models would cost many times a message's size, in one step that blocks the
loop, and would quote the message in their errors.

Only this package imports the SDK, which is slow to load.
"""

from supervisor.remote.link import Link

__all__ = ["Link"]
