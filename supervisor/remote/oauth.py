"""What logging in and renewing share: the stored form of a login, its lock, and an HTTP client."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from typing import Protocol, cast

import httpcore2
import httpx2
import msgspec
import trio
from mcp.client.oauth import OAuthError, OAuthUnavailableError, Tokens
from msgspec import Raw, Struct

from supervisor.egress.dialer import Dialer
from supervisor.remote.network import open_pool, to_core_request, translate_http_errors
from supervisor.remote.outgoing import ExchangeError
from supervisor.text import printable
from supervisor.versioned import VersionError, decode_versioned

FORMAT = 1
MAX_LOGIN_BYTES = 64 * 1024
LOCK_SECONDS = 30


class LoginStorage(Protocol):
    """Where a plugin's logins are kept, by the server's name.

    `load` and `save` block, and may raise LookupError. `hold` takes a lock between processes, and
    raises BlockingIOError if another process has it.
    """

    def load(self, server: str) -> str | None: ...

    def save(self, server: str, login: str) -> None: ...

    def hold(self, server: str) -> AbstractContextManager[None]: ...


class _EncodedLogin(Struct):
    """A login as it is stored: the SDK's tokens, and the URL of the server that they are for."""

    version: int
    url: str
    tokens: Raw


def encode_login(url: str, tokens: Tokens) -> str:
    raw = Raw(tokens.model_dump_json(exclude={"extra": True, "client": {"extra"}}))
    encoded = msgspec.json.encode(_EncodedLogin(FORMAT, url, raw))
    if len(encoded) > MAX_LOGIN_BYTES:
        raise LookupError(f"its tokens take more than {MAX_LOGIN_BYTES} bytes")
    return encoded.decode()


def decode_login(login: str) -> tuple[str, Tokens]:
    """Return the URL that the tokens are for, and the tokens. Raises LookupError."""
    try:
        stored = decode_versioned(login, _EncodedLogin, FORMAT, name="its stored login")
        return stored.url, Tokens.model_validate_json(bytes(stored.tokens))
    except VersionError as error:
        raise LookupError(str(error)) from None
    except ValueError:  # Its text might quote a token.
        raise LookupError("its stored login is damaged") from None


@asynccontextmanager
async def lock_login(storage: LoginStorage, server: str) -> AsyncIterator[None]:
    """Hold the login's lock. It is polled, since a thread that waits for it cannot be cancelled."""
    deadline = trio.current_time() + LOCK_SECONDS
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(storage.hold(server))
                break
            except BlockingIOError:
                if trio.current_time() > deadline:
                    raise LookupError("another plugsup keeps its login locked") from None
            await trio.sleep(0.05)
        yield


def describe_error(error: Exception) -> str:
    """An error as a printable clause.

    The SDK's texts quote no body. Their second sentence, advice for a programmer, is dropped.
    """
    text = str(error).partition(". ")[0] if isinstance(error, OAuthError) else str(error)
    return printable(text[:1].lower() + text[1:], 300)


def http_client(dialer: Dialer, environ: Mapping[str, str]) -> httpx2.AsyncClient:
    """A client for one request. The SDK caps its size and time, and follows no redirect away."""
    return httpx2.AsyncClient(transport=_OAuthTransport(dialer, environ), trust_env=False)


@contextmanager
def _as_outage() -> Iterator[None]:
    """Report a network failure as the SDK's error for an unavailable authorization server."""
    try:
        with translate_http_errors():
            yield
    except ExchangeError as error:
        raise OAuthUnavailableError(str(error)) from None


class _OAuthTransport(httpx2.AsyncBaseTransport):
    """Sends each request through the dialer, on a pool of its own."""

    def __init__(self, dialer: Dialer, environ: Mapping[str, str]) -> None:
        self._dialer = dialer
        self._environ = environ

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        pool = await open_pool(str(request.url), self._dialer, self._environ)
        with _as_outage():  # A request that fails leaves no connection in the pool.
            prepared = await to_core_request(request, request.url, {})
            response = await pool.handle_async_request(prepared)
        stream = _OAuthResponseStream(response, pool)
        return httpx2.Response(response.status, headers=response.headers, stream=stream)


class _OAuthResponseStream(httpx2.AsyncByteStream):
    """A response's body. Closing it closes its pool too."""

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
