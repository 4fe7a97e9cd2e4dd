"""Connect to a remote server on the user's terms."""

import functools
import importlib
import os
import shlex
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import trio

from supervisor.bundle import RemoteServer
from supervisor.egress import Allowlist, DeniedError, Dialer
from supervisor.kernel.model.storage import ConfiguredPlugin
from supervisor.kernel.secrets.masking import Mask
from supervisor.kernel.secrets.placeholders import ProcessSecrets
from supervisor.kernel.servers.refusals import RefusalLog
from supervisor.launch import RefusedError
from supervisor.text import printable

if TYPE_CHECKING:
    from supervisor.remote import RemoteConnection


async def connect_remote(
    member: ConfiguredPlugin,
    server: RemoteServer,
    secrets: ProcessSecrets,
    dialer: Dialer,
    refusals: RefusalLog,
    message_bytes: int,
) -> "RemoteConnection":
    """Raises `RefusedError`."""
    templates = member.settings.headers.get(server.name, {})
    yours = [name.lower() for name in (*templates, *server.confidential)]
    _admit(server.url, member.settings.hosts, bool(yours), refusals)
    headers = {name: secrets.fill_text(value) for name, value in templates.items()}
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()) or value != value.strip():
            message = f"the header {name} must come to one line of ASCII. Check its secret"
            raise RefusedError(message, rule="secret-unavailable", final=True)
    # The SDK takes a second to import.
    await trio.to_thread.run_sync(importlib.import_module, "supervisor.remote")
    from supervisor.remote import OAuthCredentials, RemoteConnection

    bearer = None
    if member.logins and "authorization" not in yours:
        command = f"plugsup login {member.cli_name}"
        if sum(isinstance(each, RemoteServer) for each in member.plugin.servers) > 1:
            command += f" --server {shlex.quote(printable(server.name, 80))}"
        conceal = functools.partial(secrets.mask.add, "login")
        bearer = OAuthCredentials(server, member.logins, dialer, os.environ, command, conceal)
        await bearer.load()
    return RemoteConnection(server, headers, dialer, os.environ, message_bytes, bearer)


def _admit(url: str, hosts: tuple[str, ...], has_headers: bool, refusals: RefusalLog) -> None:
    """The dialer would refuse an ungranted host too, but at each of several tries."""
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    what = "its host is refused"
    try:
        Allowlist(hosts).admit(parts.hostname or "", port)
        if has_headers:
            # The plugin chooses the URL, and so where the user's token would go.
            what = "your headers go only to a host that is granted by its full name"
            Allowlist(each for each in hosts if each[0] != "*").admit(parts.hostname or "", port)
    except DeniedError as denied:
        message = refusals.record(denied.denial, Mask({}))
        raise RefusedError(f"{what}: {message}", final=True) from None
