"""`plugsup login` and `plugsup logout`: OAuth for a plugin's remote servers."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import click

from supervisor.cli.config_access import audit_decision, find_plugin_root
from supervisor.cli.errors import expected_errors
from supervisor.cli.live import ejecting_if_config_is_broken, exit_status, take_effect
from supervisor.cli.options import config_option, flag, option, repeatable, target_argument
from supervisor.cli.terminal import say, warn

if TYPE_CHECKING:
    from supervisor.remote.login import AuthorizationPrompt
    from supervisor.store.remote_logins import RemoteLogins

server_option = option("--server", "NAME", "The plugin's server. The same as PLUGIN/NAME.")


def _find_logins(
    target: str, server: str | None, config_file: str | None
) -> tuple["RemoteLogins", str | None]:
    """Return the target plugin's logins, and the server's name if one is given.

    A target with a slash is PLUGIN/SERVER, unless all of it is a plugin's folder.
    """
    from supervisor.store import load_config
    from supervisor.store.remote_logins import RemoteLogins

    config = load_config(config_file)
    head, _, tail = target.rpartition("/")
    if head and tail and not server and not config.load_plugin(target).ok:
        target, server = head, tail
    return RemoteLogins(find_plugin_root(target, config), config), server


@contextlib.contextmanager
def _login_errors(what: str) -> Iterator[None]:
    with expected_errors():
        from supervisor.remote.login import LoginError

        try:
            yield
        except (KeyError, IndexError):  # A bug of ours, which must keep its traceback.
            raise
        except (LoginError, LookupError) as error:
            raise click.ClickException(f"{what}: {error}") from None
        except BaseExceptionGroup as group:  # The SDK waits for the browser in a nursery.
            if group.subgroup(KeyboardInterrupt):
                raise click.Abort from None
            raise


@click.command()
@target_argument
@server_option
@flag("--no-browser", "Print the address to visit, but open no browser.")
@repeatable("--scope", "SCOPE", "Ask for this scope, not those the server suggests.", "scopes")
@option("--client-id", "ID", "Use this public OAuth client, which you have registered.")
@option("--port", "N", "Await the browser on this port.", type=click.IntRange(0, 65535), default=0)
@flag("--file", "Store the tokens in a private file, even if there is a keyring.", "in_file")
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
) -> None:
    """Log in to a plugin's remote server with OAuth.

    PLUGIN is a plugin's name or folder. SERVER is needed only if it has several remote servers.
    """
    with _login_errors("not logged in"):
        import trio

        from supervisor.remote.login import LoginOptions, log_in

        logins, server = _find_logins(target, server, config)
        remote = logins.find(server)
        name, host = remote.name, urlsplit(remote.url).netloc
        audit = functools.partial(audit_decision, logins.config, root=logins.root)
        if logins.has_authorization_header(name):
            warn("your own Authorization header is sent instead, until you remove it")

        def show_prompt(prompt: "AuthorizationPrompt") -> None:
            access = " ".join(prompt.scopes) or "its default scopes"
            warn(f"{host} will get a token from {prompt.issuer} for {access}. Visit:")
            say(prompt.url)
            if not no_browser:
                import webbrowser

                # Some browsers do not return until they are closed.
                threading.Thread(target=webbrowser.open, args=[prompt.url], daemon=True).start()

        async def main() -> None:
            options = LoginOptions(client_id, " ".join(scopes).split() or None, port)
            dialer = logins.dialer(audit, warn)
            tokens = await log_in(remote.url, dialer, os.environ, options, show_prompt)
            await logins.save(name, tokens, in_file)

        trio.run(main)
        audit("login", server=name, host=host)
    say(f"Logged in to {name}.")
    take_effect(renewed=[logins.root])


@click.command()
@target_argument
@server_option
@config_option
def logout(target: str, server: str | None, config: str | None) -> int:
    """Log out of a plugin's remote servers.

    The stored tokens are deleted, and the server is asked to revoke them.
    """
    with _login_errors("not logged out"):
        import trio

        from supervisor.remote.login import LoginError, revoke

        with ejecting_if_config_is_broken(target.partition("/")[0], config):
            logins, server = _find_logins(target, server, config)
        audit = functools.partial(audit_decision, logins.config, root=logins.root)
        if not (names := [server] if server else logins.names()):
            raise click.ClickException(f"{target} has no remote server that loads")

        removed = {}
        try:
            for name in names:
                if (tokens := trio.run(logins.remove, name)) is not None:
                    removed[name] = tokens
                    audit("logout", server=name)
        finally:
            # Before the servers are asked, since they may be slow to answer.
            effect = take_effect(renewed=[logins.root], is_withdrawal=True) if removed else None
        if not removed:
            raise click.ClickException(f"you are not logged in to {target}")
        dialer = logins.dialer(audit, warn)
        for name, tokens in removed.items():
            try:
                revoked = bool(tokens) and trio.run(revoke, tokens, dialer, os.environ)
            except LoginError as error:
                warn(str(error))
                revoked = False
            say(f"Logged out of {name}." + ("" if revoked else " Its tokens could not be revoked."))
    return exit_status(effect)
