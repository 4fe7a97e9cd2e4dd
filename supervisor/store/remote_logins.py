"""A plugin's remote servers, as `login` and `logout` need them."""

import os
from collections.abc import Callable
from contextlib import suppress

from attrs import frozen

from supervisor.bundle import Plugin, Rejection, RemoteServer
from supervisor.bundle.remote import parse_remote
from supervisor.egress import Allowlist, Dialer
from supervisor.kernel.secrets.masking import Mask
from supervisor.kernel.servers.refusals import RefusalLog
from supervisor.kernel.servers.variables import with_plain_variables
from supervisor.remote.oauth import lock_login
from supervisor.store.config import Config
from supervisor.store.desired_state import load_verified
from supervisor.store.locations import state_path
from supervisor.store.logins import LoginStore


@frozen
class RemoteLogins:
    root: str
    config: Config

    @property
    def _shelf(self) -> LoginStore:
        return LoginStore(state_path(), self.config.storage_key(self.root))

    def dialer(self, audit: Callable[..., None], announce: Callable[[str], None]) -> Dialer:
        """It reaches the hosts that the plugin is granted, and no others."""
        refusals = RefusalLog(self.config.command_handle(self.root), audit, announce)
        hosts = Allowlist(self.config.settings_for(self.root).hosts)
        return Dialer(hosts, os.environ, lambda denial: refusals.report(denial, Mask({})))

    def names(self) -> list[str]:
        """Of a changed tree too, whose user must still be able to log out."""
        plugin = self.config.load_plugin(self.root)
        return [] if isinstance(plugin, Rejection) else sorted(_remote(plugin))

    def find(self, name: str | None) -> RemoteServer:
        """The one to log in to, which needs no name if it is alone. Raises LookupError."""
        if isinstance(plugin := load_verified(self.root, self.config), Rejection):
            raise LookupError(plugin.message)
        if not (servers := _remote(plugin)):
            raise LookupError("it has no remote server that loads")
        if not name and len(servers) == 1:
            (name,) = servers
        if name not in servers:
            choice = ", ".join(sorted(servers))
            raise LookupError(f"name one of its remote servers with --server: {choice}")
        server = with_plain_variables(servers[name], self.config.settings_for(self.root))
        if server.variables and not _is_sound(server.url):
            why = "its URL lacks a variable, or is not allowed"
            raise LookupError(f"{why}. `plugsup tools` says what to grant")
        return server

    async def save(self, name: str, login: str, in_file: bool) -> None:
        async with lock_login(self._shelf, name):
            self._shelf.save(name, login, in_file=in_file)

    async def remove(self, name: str) -> str | None:
        """Forget a login, and return it to be revoked: None if there was none, "" if unreadable."""
        async with lock_login(self._shelf, name):
            found = None
            with suppress(LookupError):
                found = self._shelf.load(name)
            return (found or "") if self._shelf.forget(name) else None

    def has_authorization_header(self, name: str) -> bool:
        """Whether the config gives it an Authorization header, which beats a login."""
        headers = self.config.settings_for(self.root).headers.get(name, ())
        return "authorization" in map(str.lower, headers)


def _remote(plugin: Plugin) -> dict[str, RemoteServer]:
    return {each.name: each for each in plugin.servers if isinstance(each, RemoteServer)}


def _is_sound(url: str) -> bool:
    """A URL that was made from variables has not been judged at load."""
    return "${" not in url and isinstance(parse_remote("", "sse", {"url": url}), RemoteServer)
