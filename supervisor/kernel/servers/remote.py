"""Connect to a remote server, with the hosts, headers and login that the user gave it."""

import functools
import importlib
import os
import shlex
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import trio

from supervisor.bundle import RemoteServer
from supervisor.egress import Allowlist, DeniedError
from supervisor.egress.dialer import Dialer
from supervisor.kernel.model.storage import ConfiguredPlugin
from supervisor.kernel.secrets.masking import LOGIN, Mask
from supervisor.kernel.secrets.placeholders import ProcessSecrets
from supervisor.launch import LaunchAudit
from supervisor.launch.values import config_refusal
from supervisor.text import printable

if TYPE_CHECKING:
    from supervisor.remote import RemoteConnection


async def connect_remote(
    config: ConfiguredPlugin,
    server: RemoteServer,
    secrets: ProcessSecrets,
    dialer: Dialer,
    audit: LaunchAudit,
    message_bytes: int,
) -> "RemoteConnection":
    """Return a connection, which is used as a local server's process is. Raises RefusedError."""
    templates = config.settings.headers.get(server.name, {})
    users_headers = [name.lower() for name in (*templates, *server.confidential)]
    _check_host(server.url, config.settings.hosts, bool(users_headers), audit)
    headers = {name: secrets.fill_text(value) for name, value in templates.items()}
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()) or value != value.strip():
            message = f"the header {name} must be one line of ASCII. Check its secret"
            raise config_refusal(message, rule="secret-unavailable")
    # The SDK takes a second to import.
    await trio.to_thread.run_sync(importlib.import_module, "supervisor.remote")
    from supervisor.remote import OAuthCredentials, RemoteConnection

    credentials = None
    if config.logins and "authorization" not in users_headers:
        command = f"plugsup login {config.cli_name}"
        if len([other for other in config.plugin.servers if isinstance(other, RemoteServer)]) > 1:
            command += f" --server {shlex.quote(printable(server.name, 80))}"
        add_to_mask = functools.partial(secrets.mask.add, LOGIN)
        credentials = OAuthCredentials(
            server, config.logins, dialer, os.environ, command, add_to_mask
        )
        await credentials.load()
    return RemoteConnection(server, headers, dialer, os.environ, message_bytes, credentials)


def _check_host(url: str, hosts: tuple[str, ...], has_headers: bool, audit: LaunchAudit) -> None:
    """Refuse a URL whose host is not granted. The dialer would too, but at each of its tries."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    port = parts.port or (443 if parts.scheme == "https" else 80)
    problem = "its host is refused"
    try:
        Allowlist(hosts).admit(host, port)
        if has_headers:
            # The plugin chooses the URL, and so where the user's token would go.
            problem = "your headers go only to a host that is granted by its full name"
            Allowlist(entry for entry in hosts if not entry.startswith("*")).admit(host, port)
    except DeniedError as error:
        message = audit.record_denial(error.denial, Mask({}).host)
        raise config_refusal(f"{problem}: {message}", rule="connection-failure") from None
