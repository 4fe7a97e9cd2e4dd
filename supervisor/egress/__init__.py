"""A plugin's only way to the network: the hosts it may reach, and the proxy that holds it to them.

`hosts` and `allowlist` are the rules, and are pure. `dialer` applies them and connects, directly or
through the user's `upstream` proxy. `serving` accepts a child's connections, and hands each to
`relay` as plain TCP or to `proxy`, which reads HTTP through `wire` and rewrites it by `messages`.
It knows no sandbox, process or plugin.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from supervisor.egress.allowlist import Allowlist, Denial, DeniedError
from supervisor.egress.environment import (
    certificate_variables,
    proxy_variables,
    tls_context,
    upstream_variables,
)
from supervisor.egress.hosts import check_host

if TYPE_CHECKING:
    from supervisor.egress.dialer import Dialer
    from supervisor.egress.serving import serve_egress
else:

    def __getattr__(name):
        if module := {"Dialer": "dialer", "serve_egress": "serving"}.get(name):
            return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(name)


__all__ = [
    "Allowlist",
    "Denial",
    "DeniedError",
    "Dialer",
    "certificate_variables",
    "check_host",
    "proxy_variables",
    "serve_egress",
    "tls_context",
    "upstream_variables",
]
