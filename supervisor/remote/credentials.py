"""Use a stored login, and renew it. Nothing here involves the user or a browser."""

import functools
import math
from collections.abc import Callable, Mapping

import trio
from mcp.client.oauth import OAuthError, OAuthSteps, StepContext, Tokens

from supervisor.bundle import RemoteServer
from supervisor.egress import Dialer
from supervisor.remote.oauth import (
    LoginStorage,
    decode_login,
    describe_oauth_error,
    encode_login,
    lock_login,
    oauth_http_client,
)

RENEW_SECONDS = 15
# After a failure, so that an authorization server's outage does not delay every call.
RETRY_SECONDS = 30


class OAuthCredentials:
    """`command` is how the user logs in. `conceal` is given each token before its first use."""

    def __init__(
        self,
        server: RemoteServer,
        shelf: LoginStorage,
        dialer: Dialer,
        environ: Mapping[str, str],
        command: str,
        conceal: Callable[[str], None],
    ) -> None:
        self.command = command
        self.tokens: Tokens | None = None
        self._server = server
        self._shelf = shelf
        self._conceal = conceal
        client = functools.partial(oauth_http_client, dialer, environ)
        self._context = StepContext(server_url=server.url, http_client_factory=client)
        self._renewing = trio.Lock()
        self._stored: str | None = None
        self._trouble = ""
        self._failed_at = -math.inf

    @property
    def remedy(self) -> str:
        """To follow the news of a 401."""
        return f"{', and ' * bool(self._trouble)}{self._trouble}. Run `{self.command}`"

    async def load(self) -> None:
        try:
            await self._take_stored()
        except (LookupError, OSError) as fault:  # The server may need no login.
            self._trouble = describe_oauth_error(fault)

    async def current(self) -> Tokens | None:
        tokens = self.tokens
        if tokens and tokens.expires_soon and tokens.refresh_token and not self._has_just_failed():
            await self.renew(tokens, rejected=False)
        return self.tokens

    async def renew(self, old: Tokens | None, *, rejected: bool = True) -> bool:
        """Whether there are now other tokens than `old`."""
        async with self._renewing:
            if self.tokens is old and (rejected or not self._has_just_failed()):
                try:
                    # A refresh token may work only once, so all who share it take turns.
                    async with lock_login(self._shelf, self._server.name):
                        await self._take_stored()
                        now = self.tokens
                        if now and (now is old or now.expires_soon):
                            await self._refresh(now)
                except (OAuthError, LookupError, OSError) as fault:
                    self._trouble = f"its login was not renewed: {describe_oauth_error(fault)}"
                    self._failed_at = trio.current_time()
        return self.tokens is not old and self.tokens is not None

    def _has_just_failed(self) -> bool:
        return trio.current_time() < self._failed_at + RETRY_SECONDS

    async def _take_stored(self) -> None:
        """Unless it is unchanged: ours may be newer, if it could not be saved."""
        name = self._server.name
        stored = await trio.to_thread.run_sync(self._shelf.load, name, abandon_on_cancel=True)
        if stored != self._stored:
            self._stored, self.tokens, self._trouble = stored, None, ""
            if stored:
                url, tokens = decode_login(stored)
                if url == self._server.url:
                    self._adopt(tokens)
                else:
                    self._trouble = "its URL has changed since you logged in"

    async def _refresh(self, tokens: Tokens) -> None:
        # Once the request has left, to be cancelled is to lose the login.
        with trio.move_on_after(RENEW_SECONDS, shield=True):
            fresh = await OAuthSteps().refresh(self._context, tokens)
            packed = encode_login(self._server.url, fresh)
            self._adopt(fresh)
            with trio.move_on_after(RENEW_SECONDS, shield=True):
                save = functools.partial(self._shelf.save, self._server.name, packed)
                await trio.to_thread.run_sync(save, abandon_on_cancel=True)
                self._stored = packed
            return
        raise LookupError(f"it took more than {RENEW_SECONDS} s")

    def _adopt(self, tokens: Tokens) -> None:
        client_secret = tokens.client.client_secret if tokens.client else None
        for secret in filter(None, (client_secret, tokens.refresh_token, tokens.access_token)):
            self._conceal(secret)
        self.tokens, self._trouble = tokens, ""
