"""Log in by the SDK's authorization code flow, and log out."""

import ipaddress
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from mcp.client import oauth as sdk
from msgspec import Struct

from supervisor.egress.dialer import Dialer
from supervisor.remote.library_logs import mute_library_logs
from supervisor.remote.oauth import client_factory, decode_login, describe_error, encode_login

LOGIN_SECONDS = 300
MAX_URL_CHARACTERS = 8192


class LoginError(Exception):
    """Logging in or out failed. The text is one line that is safe to print."""


class LoginOptions(Struct, frozen=True):
    """The user's choices for a login.

    By default plugsup registers itself as a client, asks for the scopes that the server suggests,
    and waits for the browser's callback on any free port.
    """

    client_id: str | None = None
    scopes: Sequence[str] | None = None
    port: int = 0


class AuthorizationPrompt(Struct, frozen=True):
    """Where the user is to go, and what they will be asked to allow."""

    url: str
    issuer: str
    scopes: tuple[str, ...]


class _LoginSteps(sdk.OAuthSteps):
    """The SDK's steps of a login, extended to check the URL and to keep the prompt and tokens."""

    prompt: AuthorizationPrompt
    tokens: sdk.Tokens

    def __init__(self, client_id: str | None) -> None:
        self._client_id = client_id

    async def get_client(
        self, ctx: sdk.StepContext, discovery: sdk.Discovery, scopes: Sequence[str], /
    ) -> sdk.RegisteredClient:
        if self._client_id is None:
            return await super().get_client(ctx, discovery, scopes)
        issuer = discovery.authorization_server.issuer
        return sdk.RegisteredClient(
            issuer=issuer, client_id=self._client_id, token_endpoint_auth_method="none"
        )

    async def start_authorization(
        self, ctx: sdk.StepContext, discovery: sdk.Discovery, /, *args: Any, **params: Any
    ) -> sdk.PendingAuthorization:
        pending = await super().start_authorization(ctx, discovery, *args, **params)
        if not _is_safe(pending.url):
            raise sdk.OAuthError("its authorization URL is not plain https, or is too long")
        issuer = discovery.authorization_server.issuer
        self.prompt = AuthorizationPrompt(pending.url, issuer, pending.scopes)
        return pending

    async def finish_authorization(self, *args: Any, **params: Any) -> sdk.Tokens:
        self.tokens = await super().finish_authorization(*args, **params)
        return self.tokens


def _is_safe(url: str) -> bool:
    """Whether a URL is https, or http on loopback. A browser hands other schemes to programs."""
    if len(url) > MAX_URL_CHARACTERS or not (url.isascii() and url.isprintable()):
        return False
    try:
        parts = urlsplit(url)
        host = parts.hostname or ""
        if parts.scheme != "http":
            return parts.scheme == "https"
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


async def log_in(
    url: str,
    dialer: Dialer,
    environ: Mapping[str, str],
    options: LoginOptions,
    show_prompt: Callable[[AuthorizationPrompt], None],
) -> str:
    """Have the user authorize us in a browser, and return the login to store."""
    steps = _LoginSteps(options.client_id)
    callback = f"http://127.0.0.1:{options.port}/{{issuer_hash}}/callback"

    async def open_url(_: str) -> None:
        show_prompt(steps.prompt)

    try:
        app = sdk.OAuthApp(
            "plugsup",
            store=sdk.InMemoryOAuthStore(),
            server_settings={url: sdk.ServerSettings(scopes=options.scopes, redirect_uri=callback)},
            steps=steps,
            http_client_factory=client_factory(dialer, environ),
        )
        with mute_library_logs():
            auth = app.auth(url, user_id="user")
            await sdk.authorize_in_browser(auth, open_url=open_url, timeout=LOGIN_SECONDS)
        return encode_login(url, steps.tokens)
    except sdk.PreRegistrationRequiredError as error:
        path = urlsplit(error.redirect_uri).path
        raise LoginError(
            "its authorization server registers no clients. Register a public one there, with the "
            f"redirect URI http://127.0.0.1:PORT{path}, and give --client-id and --port"
        ) from None
    except (sdk.OAuthError, LookupError) as error:
        raise LoginError(describe_error(error)) from None


async def revoke(login: str, dialer: Dialer, environ: Mapping[str, str]) -> bool:
    """Revoke a login's tokens. Return False if the authorization server has no way to."""
    try:
        url, tokens = decode_login(login)
        factory = client_factory(dialer, environ)
        with mute_library_logs():
            context = sdk.StepContext(server_url=url, http_client_factory=factory)
            return await sdk.OAuthSteps().revoke(context, tokens)
    except (sdk.OAuthError, LookupError) as error:
        raise LoginError(describe_error(error)) from None
