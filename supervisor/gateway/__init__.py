"""The gateway: the kernel as one MCP server, for clients of either era. It knows no child.

    connection    carries a session as lines of JSON, over stdio or the daemon's socket
    http          carries sessions over Streamable HTTP. Imported only when it is used
    session       answers one client's requests, whose parameters `schema` describes
    router        takes a request for a tool, prompt, resource or completion to the kernel
    changes       tells a client of changes to lists and resources
    clients       puts a child's questions to a legacy client; `parking` does so for a modern one
    tool_view     shortens the list of tools, and finds those that it leaves out
    skills        serves the plugins' skills
    instructions  labels and bounds what the servers say of their own use
    apps          serves the plugins' views, and keeps each to its own server
    tasks         runs a call in the background, for a client that polls for its result
    eras          converts results between the versions of MCP

The *legacy* era is MCP up to 2025-11-25, with a handshake. The *modern* one, 2026-07-28, has none.
"""

from supervisor.gateway.clients import ClientChannel
from supervisor.gateway.connection import serve_connection, serve_stdio
from supervisor.gateway.session import GatewaySession

__all__ = ["ClientChannel", "GatewaySession", "serve_connection", "serve_stdio"]
