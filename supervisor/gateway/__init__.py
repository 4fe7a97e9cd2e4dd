"""The kernel as one MCP server, for clients of either era.

`session` routes a method and its parameters to a result, and knows no transport; `stdio` puts a
pair of pipes in front of it.
"""

from supervisor.gateway.stdio import serve_stdio

__all__ = ["serve_stdio"]
