"""`plugsup daemon`, one kernel for all agents, and `plugsup connect`, their way to it."""

import os
from functools import partial
from typing import Any

import click

import supervisor.connect
from supervisor.cli.control import socket_option
from supervisor.cli.errors import expected_errors
from supervisor.cli.kernel_command import kernel_options
from supervisor.cli.options import VerboseCommand, flag, folders_argument, option, repeatable
from supervisor.version import VERSION


@click.command(cls=VerboseCommand)
@folders_argument
@socket_option
@option("--group", "NAME", "Also let this Unix group's members connect, as agents only.")
@option("--http", "ADDR", "Also serve MCP over HTTP, at PORT or HOST:PORT.")
@flag("--no-auth", "Let HTTP clients in without a token.")
@repeatable("--allow-origin", "ORIGIN", "Accept HTTP requests from web pages of this origin.")
@repeatable("--allow-host", "HOST", "Accept HTTP requests that have this Host header.")
@option("--on-demand", None, "Only for `connect --start` to give.", is_flag=True, hidden=True)
@kernel_options
def daemon(
    socket: str | None,
    group: str | None,
    http: str | None,
    no_auth: bool,
    allow_origin: tuple[str, ...],
    allow_host: tuple[str, ...],
    on_demand: bool,
    **options: Any,
) -> None:
    """Serve the plugins to all your agents from one process.

    Each agent runs `plugsup connect` as its MCP server. DIR is a plugin's folder, or an installed
    plugin's name. With none, all your plugins are served.
    """
    if http is None and (no_auth or allow_origin or allow_host):
        raise click.UsageError("--no-auth, --allow-origin and --allow-host need --http.")
    with expected_errors():
        from supervisor.daemon.errors import unwrap_expected_errors
        from supervisor.daemon.lifecycle import run_daemon
        from supervisor.embed import KernelOptions

        front = None
        if http is not None:
            from supervisor.gateway.http import HttpOptions, serve_http

            http_options = HttpOptions(http, not no_auth, origins=allow_origin, hosts=allow_host)
            front = partial(serve_http, options=http_options)
        path = os.path.abspath(socket) if socket else supervisor.connect.default_socket()
        with unwrap_expected_errors():
            run_daemon(KernelOptions(**options), path, group, front, on_demand)


# Each agent brings its own workspace.
daemon.params = [param for param in daemon.params if param.name != "workspace"]


@click.command()
@socket_option
@option("--workspace", "DIR", "What ${WORKSPACE} means for this agent. Default: this folder.")
@option("--wait", "SECONDS", "How long a request waits while the daemon is away. Default: 30.")
@flag("--start", "Start the daemon if there is none.")
def connect(start: bool, **options: str | None) -> int:
    """Connect an agent to the daemon, as an MCP server on stdio."""
    given = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return supervisor.connect.main([*given, "--start"] if start else given, VERSION)
