"""Send git's https through a proxy of ours, which connects to public addresses only.

git follows redirects and resolves names by itself, so a look at its URL beforehand binds nothing.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from anyio.from_thread import start_blocking_portal

from supervisor.egress import Allowlist, Denial, Dialer, proxy_variables, serve_egress
from supervisor.egress.upstream import UpstreamError, choose_upstream
from supervisor.install.source import InstallSource, private_address_error
from supervisor.store.installed import InstallError


@contextmanager
def public_only_proxy(source: InstallSource) -> Iterator[dict[str, str]]:
    """Yield the variables for git. The user's own proxy is still used, behind ours."""
    try:
        # git would show no more of this than a status code.
        if source.location.startswith("https://"):
            choose_upstream(os.environ, source.host, 443, secure=True)
    except UpstreamError as fault:
        raise InstallError(f"{fault}. Or install from {source.location} itself") from None
    denials: list[Denial] = []
    dialer = Dialer(Allowlist(["*:*"]), os.environ, denials.append)
    with socket.create_server(("127.0.0.1", 0)) as door, start_blocking_portal("trio") as portal:
        serving = portal.start_task_soon(serve_egress, dialer, door, {})
        try:
            yield proxy_variables(door.getsockname()[1]) | {"no_proxy": "", "NO_PROXY": ""}
        except InstallError:
            if denials:
                raise private_address_error(denials[0].host) from None
            raise
        finally:
            serving.cancel()
