"""`plugsup daemon` and `connect`."""

import os
from functools import partial
from typing import Any

import click

from supervisor import connect as bridge
from supervisor.cli.control import socket_option
from supervisor.cli.options import expected_errors
from supervisor.cli.serve import folders_argument, kernel_options


@click.command()
@folders_argument
@socket_option
@click.option("--group", metavar="NAME", help="Also admit this group's members, as agents.")
@click.option("--http", metavar="ADDR", help="Also serve HTTP, at PORT or HOST:PORT.")
@click.option("--no-auth", is_flag=True, help="Ask HTTP clients for no token.")
@click.option("--allow-origin", metavar="ORIGIN", multiple=True, help="A web page's; may repeat.")
@click.option("--allow-host", metavar="HOST", multiple=True, help="A Host header; may repeat.")
@kernel_options
def daemon(
    socket: str | None,
    group: str | None,
    http: str | None,
    no_auth: bool,
    allow_origin: tuple[str, ...],
    allow_host: tuple[str, ...],
    **options: Any,
) -> int:
    """Serve the plugins to all your agents, each of which runs `plugsup connect`."""
    if http is None and (no_auth or allow_origin or allow_host):
        raise click.UsageError("--no-auth, --allow-origin and --allow-host need --http.")
    with expected_errors():
        from supervisor.daemon.errors import unwrap_expected_errors
        from supervisor.daemon.lifecycle import run_daemon
        from supervisor.embed import KernelOptions

        front = None
        if http is not None:
            from supervisor.gateway.http import HttpOptions, serve_http

            front = partial(
                serve_http, options=HttpOptions(http, not no_auth, allow_origin, allow_host)
            )
        path = os.path.abspath(socket) if socket else bridge.default_socket()
        with unwrap_expected_errors():
            run_daemon(KernelOptions(**options), path, group, front)
    return 0


# Each agent brings its own workspace.
daemon.params = [each for each in daemon.params if each.name != "workspace"]


@click.command()
@socket_option
@click.option("--workspace", metavar="DIR", help="${WORKSPACE}; by default, this folder.")
@click.option("--wait", metavar="SECONDS", help="How long a call waits for a daemon; 30.")
def connect(**options: str | None) -> int:
    """Be an MCP server on stdio, by way of the daemon."""
    return bridge.main([f"--{key}={value}" for key, value in options.items() if value is not None])
