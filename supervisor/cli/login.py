"""`plugsup login` and `logout`."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import click

from supervisor.cli.options import audit_decision, config_option, expected_errors, find_plugin_root
from supervisor.cli.printing import say, warn

if TYPE_CHECKING:
    from supervisor.remote.login import AuthorizationPrompt
    from supervisor.store.remote_logins import RemoteLogins

target_argument = click.argument("target", metavar="PLUGIN[/SERVER]")
server_option = click.option("--server", metavar="NAME", help="The same as /SERVER.")


def _meant(target: str, server: str | None, file: str | None) -> tuple["RemoteLogins", str | None]:
    """A target with a slash may be a plugin's folder, too."""
    from supervisor.store import load_config
    from supervisor.store.remote_logins import RemoteLogins

    config = load_config(file)
    head, _, tail = target.rpartition("/")
    if head and tail and not server and not config.load_plugin(target).ok:
        target, server = head, tail
    return RemoteLogins(find_plugin_root(target, config), config), server


@contextlib.contextmanager
def _expecting(what: str) -> Iterator[None]:
    with expected_errors():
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

        from supervisor.remote.login import LoginOptions, log_in

        accounts, server = _meant(target, server, config)
        remote = accounts.find(server)
        name, host = remote.name, urlsplit(remote.url).netloc
        audit = functools.partial(audit_decision, accounts.config, root=accounts.root)
        if accounts.has_authorization_header(name):
            warn("your own Authorization header is sent instead, until you remove it")

        def invite(invitation: "AuthorizationPrompt") -> None:
            access = " ".join(invitation.scopes) or "its default scopes"
            warn(f"{host} will get a token from {invitation.issuer} for {access}. Visit:")
            say(invitation.url)
            if not no_browser:
                import webbrowser

                # Some browsers do not return until they are closed.
                threading.Thread(target=webbrowser.open, args=[invitation.url], daemon=True).start()

        async def main() -> None:
            wishes = LoginOptions(client_id, " ".join(scopes).split() or None, port)
            dialer = accounts.dialer(audit, warn)
            found = await log_in(remote.url, dialer, os.environ, wishes, invite)
            await accounts.save(name, found, in_file)

        trio.run(main)
        audit("login", server=name, host=host)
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

        accounts, server = _meant(target, server, config)
        audit = functools.partial(audit_decision, accounts.config, root=accounts.root)
        if not (names := [server] if server else accounts.names()):
            raise click.ClickException(f"{target} has no remote server that loads")

        async def leave(name: str) -> bool:
            if (found := await accounts.remove(name)) is None:
                return False
            audit("logout", server=name)
            dialer = accounts.dialer(audit, warn)
            try:
                revoked = bool(found) and await revoke(found, dialer, os.environ)
            except LoginError as fault:
                warn(str(fault))
                revoked = False
            say(f"Logged out of {name}." + " Its tokens could not be revoked." * (not revoked))
            return True

        if not [name for name in names if trio.run(leave, name)]:
            raise click.ClickException(f"you are not logged in to {target}")
    return 0
