"""`plugsup login` and `logout`."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import click

from supervisor.cli.choosing import config_option, expecting_faults, record, root_of
from supervisor.cli.printing import complain, say

if TYPE_CHECKING:
    from supervisor.remote.login import Invitation

target_argument = click.argument("target", metavar="PLUGIN[/SERVER]")
server_option = click.option("--server", metavar="NAME", help="The same as /SERVER.")


class _Target:
    """A plugin, with the remote servers that the command means."""

    def __init__(self, target: str, server: str | None, config_file: str | None) -> None:
        from supervisor.bundle import DiskFileSystem, Rejection, RemoteServer, load_agent_plugin
        from supervisor.egress import Allowlist, Dialer
        from supervisor.kernel import PluginSettings
        from supervisor.kernel.masking import Mask
        from supervisor.kernel.refusals import Refusals
        from supervisor.kernel.variables import foreseen
        from supervisor.store import load_config, state_path
        from supervisor.store.logins import LoginStore

        config = load_config(config_file)
        head, _, tail = target.rpartition("/")
        if head and tail and not server and not load_agent_plugin(DiskFileSystem(), target).ok:
            target, server = head, tail
        self.root = root_of(target, config)
        plugin = config.load_plugin(self.root)
        servers = () if isinstance(plugin, Rejection) else plugin.servers
        self.settings = config.by_path.get(self.root, PluginSettings())
        remote = [foreseen(each, self.settings) for each in servers if type(each) is RemoteServer]
        self.urls = {each.name: each.url for each in remote}
        self.unsettled = {
            each.name for each in remote if each.variables and not _is_sound(each.url)
        }
        self.names = [server] if server else sorted(self.urls)
        if not self.names:
            raise click.ClickException(f"{target} has no remote server that loads")
        self.shelf = LoginStore(state_path(), config.as_written(self.root))
        self.record = functools.partial(record, config, root=self.root)
        refusals = Refusals(config.handle_of(self.root), self.record, complain)
        self.dialer = Dialer(
            Allowlist(self.settings.hosts), os.environ, lambda each: refusals.tell(each, Mask({}))
        )


def _is_sound(url: str) -> bool:
    """A URL that was made from variables has not been judged at load."""
    from supervisor.bundle.remote import RemoteServer, parse_remote

    return "${" not in url and isinstance(parse_remote("", "sse", {"url": url}), RemoteServer)


@contextlib.contextmanager
def _expecting(what: str) -> Iterator[None]:
    with expecting_faults():
        from supervisor.remote.login import LoginError

        try:
            yield
        except (LoginError, LookupError) as fault:
            raise click.ClickException(f"{what}: {fault}") from None
        except BaseExceptionGroup as group:  # The SDK waits for the browser in a nursery.
            if group.subgroup(KeyboardInterrupt):
                raise click.Abort from None
            raise


@click.command()
@target_argument
@server_option
@click.option("--no-browser", is_flag=True, help="Only print the address to visit.")
@click.option("--scope", "scopes", multiple=True, help="Instead of the server's; may repeat.")
@click.option("--client-id", metavar="ID", help="A public client that you have registered.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The callback's port.")
@click.option("--file", "in_file", is_flag=True, help="Keep the tokens out of the keyring.")
@config_option
def login(
    target: str,
    server: str | None,
    no_browser: bool,
    scopes: tuple[str, ...],
    client_id: str | None,
    port: int,
    in_file: bool,
    config: str | None,
) -> int:
    """Log in to a plugin's remote server, by OAuth."""
    with _expecting("not logged in"):
        import trio

        from supervisor.remote.login import Wishes, log_in
        from supervisor.remote.oauth import holding

        plugin = _Target(target, server, config)
        name, *others = plugin.names
        if others or name not in plugin.urls:
            choice = ", ".join(sorted(plugin.urls)) or "it has none"
            raise click.ClickException(f"name one of its remote servers with --server: {choice}")
        if name in plugin.unsettled:
            why = "its URL lacks a variable, or is not allowed"
            raise click.ClickException(f"{why}. `plugsup tools` says what to grant")
        url, host = plugin.urls[name], urlsplit(plugin.urls[name]).netloc
        if "authorization" in map(str.lower, plugin.settings.headers.get(name, ())):
            complain("your own Authorization header is sent instead, until you remove it")

        def invite(invitation: "Invitation") -> None:
            access = " ".join(invitation.scopes) or "its default scopes"
            complain(f"{host} will get a token from {invitation.issuer} for {access}. Visit:")
            say(invitation.url)
            if not no_browser:
                import webbrowser

                # Some browsers do not return until they are closed.
                threading.Thread(target=webbrowser.open, args=[invitation.url], daemon=True).start()

        async def main() -> None:
            wishes = Wishes(client_id, " ".join(scopes).split() or None, port)
            found = await log_in(url, plugin.dialer, os.environ, wishes, invite)
            async with holding(plugin.shelf, name):
                plugin.shelf.save(name, found, in_file=in_file)

        trio.run(main)
        plugin.record("login", server=name, host=host)
    say(f"Logged in to {name}. If a daemon has ejected it, `plugsup restore` brings it back.")
    return 0


@click.command()
@target_argument
@server_option
@config_option
def logout(target: str, server: str | None, config: str | None) -> int:
    """Forget the login to a plugin's remote servers, and revoke it."""
    with _expecting("not logged out"):
        import trio

        from supervisor.remote.login import LoginError, revoke
        from supervisor.remote.oauth import holding

        plugin = _Target(target, server, config)

        async def leave(name: str) -> bool:
            found = None
            async with holding(plugin.shelf, name):
                with contextlib.suppress(LookupError):  # It can be forgotten unread.
                    found = plugin.shelf.load(name)
                if not plugin.shelf.forget(name):
                    return False
            plugin.record("logout", server=name)
            try:
                revoked = found is not None and await revoke(found, plugin.dialer, os.environ)
            except LoginError as fault:
                complain(str(fault))
                revoked = False
            say(f"Logged out of {name}." + " Its tokens could not be revoked." * (not revoked))
            return True

        if not [name for name in plugin.names if trio.run(leave, name)]:
            raise click.ClickException(f"you are not logged in to {target}")
    return 0
