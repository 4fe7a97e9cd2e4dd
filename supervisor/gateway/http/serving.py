"""`serve_http`, which puts the listener and the application together."""

import ipaddress
import logging
from typing import NoReturn

import trio

from supervisor.gateway.http.app import HttpApp, MetricsSource
from supervisor.gateway.http.listener import HttpConnections, listen
from supervisor.gateway.http.options import HttpOptions
from supervisor.kernel import Kernel
from supervisor.store import state_path
from supervisor.store.tokens import TokenError, TokenStore


async def serve_http(
    kernel: Kernel,
    meter: MetricsSource,
    options: HttpOptions,
    task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED,
) -> NoReturn:
    """Serve until cancelled, and report the URL once listening.

    Before that it raises ValueError for bad options, or OSError if it cannot listen.
    """
    notice = kernel.log_notice
    # The SDK logs each refusal, which would let anyone fill the journal.
    for name in ("mcp.server", "sse_starlette"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    host, port = options.endpoint()
    tokens = TokenStore(state_path()) if options.require_token else None
    try:
        if tokens and not tokens.all():
            notice("HTTP refuses everyone until there is a token. Run `plugsup token create NAME`")
    except TokenError as error:
        notice(f"HTTP refuses everyone: {error}")
    async with await listen(host, port) as listener:
        address, port, *_ = listener.socket.getsockname()
        app = HttpApp(kernel, meter, tokens, options, port)
        if not ipaddress.ip_address(address).is_loopback:
            danger = "without encryption" if tokens else "and anyone there may use every plugin"
            notice(f"HTTP is open to other machines, {danger}. Put a proxy with TLS in front")
        async with trio.open_nursery() as nursery:
            await nursery.start(app.run)
            task_status.started(f"http://{host}:{port}/mcp")
            await HttpConnections(app, kernel.report_bug).serve(listener)
    raise AssertionError("only cancellation ends it")
