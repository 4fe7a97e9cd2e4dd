"""The HTTP front: Streamable HTTP in both eras, with bearer tokens, health and metrics.

`listener` owns the connections, `front` admits a request, and `stateless` or `sessions` carries it
to the gateway's `Session`. It routes no MCP method itself, and parameters and results stay the
bytes that arrived.
"""

from supervisor.gateway.http.options import HttpOptions
from supervisor.gateway.http.serving import serve_http

__all__ = ["HttpOptions", "serve_http"]
