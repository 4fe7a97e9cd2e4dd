"""What logging in and renewing share: a dialled HTTP client, and the stored form of a login."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from typing import Protocol, cast

import httpcore2
import httpx2
import msgspec
import trio
from mcp.client.oauth import OAuthError, OAuthUnavailableError, Tokens
from msgspec import Raw, Struct

from supervisor.egress import Dialer, tls_context
from supervisor.remote.network import open_pool, to_core_request, translate_http_errors
from supervisor.remote.outgoing import ExchangeError
from supervisor.text import printable

FORMAT = 1
MAX_LOGIN_BYTES = 64 * 1024
LOCK_SECONDS = 30


class LoginStorage(Protocol):
    """Where a plugin's logins are kept. `load` and `save` block, and may raise LookupError."""

    def load(self, server: str) -> str | None: ...

    def save(self, server: str, login: str) -> None: ...

    def hold(self, server: str) -> AbstractContextManager[None]: ...


class _EncodedLogin(Struct):
    version: int
    url: str
    tokens: Raw


def encode_login(url: str, tokens: Tokens) -> str:
    raw = Raw(tokens.model_dump_json(exclude={"extra": True, "client": {"extra"}}))
    packed = msgspec.json.encode(_EncodedLogin(FORMAT, url, raw))
    if len(packed) > MAX_LOGIN_BYTES:
        raise LookupError(f"its tokens take more than {MAX_LOGIN_BYTES} bytes")
    return packed.decode()


def decode_login(login: str) -> tuple[str, Tokens]:
    """The URL that the tokens are for, and the tokens."""
    try:
        stored = msgspec.json.decode(login, type=_EncodedLogin)
        if stored.version == FORMAT:
            return stored.url, Tokens.model_validate_json(bytes(stored.tokens))
    except ValueError:
        pass
    raise LookupError("its stored login is damaged, or from a newer plugsup")


@asynccontextmanager
async def lock_login(shelf: LoginStorage, server: str) -> AsyncIterator[None]:
    """By polling, since a thread that waits for a lock cannot be cancelled."""
    deadline = trio.current_time() + LOCK_SECONDS
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(shelf.hold(server))
                break
            except BlockingIOError:
                if trio.current_time() > deadline:
                    raise LookupError("another plugsup keeps its login locked") from None
            await trio.sleep(0.05)
        yield


def describe_oauth_error(error: Exception) -> str:
    """The SDK's texts quote no body. Their second sentence is advice for a programmer."""
    text = str(error).partition(". ")[0] if isinstance(error, OAuthError) else str(error)
    return printable(text[:1].lower() + text[1:], 300)


def oauth_http_client(dialer: Dialer, environ: Mapping[str, str]) -> httpx2.AsyncClient:
    """For one request. The SDK caps its body and its time, and follows no redirect elsewhere."""
    return httpx2.AsyncClient(transport=_OAuthTransport(dialer, environ), trust_env=False)


@contextmanager
def _as_outage() -> Iterator[None]:
    try:
        with translate_http_errors():
            yield
    except ExchangeError as error:
        raise OAuthUnavailableError(str(error)) from None


class _OAuthTransport(httpx2.AsyncBaseTransport):
    def __init__(self, dialer: Dialer, environ: Mapping[str, str]) -> None:
        self._dialer = dialer
        self._environ = environ

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        tls = None
        if request.url.scheme == "https":
            tls = await trio.to_thread.run_sync(tls_context, self._environ)
        pool = open_pool(self._dialer, tls)
        with _as_outage():  # A request that fails leaves no connection in the pool.
            response = await pool.handle_async_request(
                await to_core_request(request, request.url, {})
            )
        stream = _OAuthResponseStream(response, pool)
        return httpx2.Response(response.status, headers=response.headers, stream=stream)


class _OAuthResponseStream(httpx2.AsyncByteStream):
    def __init__(self, response: httpcore2.Response, pool: httpcore2.AsyncConnectionPool) -> None:
        self._response = response
        self._pool = pool

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_outage():
            async for chunk in cast(AsyncIterable[bytes], self._response.stream):
                yield chunk

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            await self._response.aclose()
            await self._pool.aclose()
