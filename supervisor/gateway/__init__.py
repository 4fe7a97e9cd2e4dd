"""The kernel as one MCP server, for clients of either era. It knows no child.

`session` answers a client's requests, whatever carries them. `connection` carries them as lines.
"""

from supervisor.gateway.clients import ClientChannel
from supervisor.gateway.connection import serve_connection, serve_stdio
from supervisor.gateway.session import GatewaySession

__all__ = ["ClientChannel", "GatewaySession", "serve_connection", "serve_stdio"]
