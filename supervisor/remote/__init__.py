"""An MCP server reached over HTTP, made to look like a process. It knows no kernel and no config.

    kernel -> pipe -> SdkRelay -> the SDK's transport -> GuardedTransport -> Dialer -> server
    kernel <- pipe <- Inbox <--------------------------- GuardedTransport <----------- server

`RemoteConnection` owns the pipes and runs all of these. The SDK keeps the session, the standing
stream, resumption and cancellation. It never sees what a server says: its models would cost many
times a message's size, in one step that blocks the loop, and would quote the message in errors.

`login` obtains OAuth tokens by the SDK's flow, and `OAuthCredentials` uses and renews them.

The SDK is slow to load, so this package is imported only when it is needed.
"""

from supervisor.remote.connection import RemoteConnection
from supervisor.remote.credentials import OAuthCredentials

__all__ = ["OAuthCredentials", "RemoteConnection"]
