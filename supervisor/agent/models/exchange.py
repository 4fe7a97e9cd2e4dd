"""One request to an endpoint, through its SDK, and the reading of the response within bounds.

The SDKs read a stream without any bound and build its events unchecked, so the events are taken
from the raw response.
"""

import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from functools import cache
from ipaddress import ip_address
from types import ModuleType
from typing import Any, Protocol, cast

import httpx2
import msgspec
import trio
from attrs import field, frozen

from supervisor.agent.models.failures import status_error
from supervisor.agent.models.interface import ModelError, ModelRequest
from supervisor.agent.models.reply_builder import ReplyBuilder

CONNECT_SECONDS = 10
# A stream can be kept alive for ever with pings.
REPLY_SECONDS = 3600
# An event of some 300 bytes may hold one token.
MAX_STREAM_BYTES = 64 * 1024 * 1024
MAX_EVENT_BYTES = 4 * 1024 * 1024
MAX_ERROR_BYTES = 64 * 1024


class WireFormat(Protocol):
    """A module that knows one provider's wire format."""

    def send(
        self, sdk: ModuleType, options: dict[str, Any], model: str, request: ModelRequest
    ) -> AbstractAsyncContextManager[Any]:
        """`options` are for the SDK's client. Gives the SDK's raw response."""

    def take(self, data: str, draft: ReplyBuilder) -> bool:
        """Add one event's data to the draft, and say whether it was the last."""


@frozen
class ModelEndpoint:
    """`prefix` begins the names of the provider's variables. `key` is empty if there is none."""

    prefix: str
    url: httpx2.URL
    key: str = field(repr=False)
    silence_seconds: float


class ModelExchange:
    """Has a connection of its own, so that a model holds nothing that needs closing."""

    def __init__(self, endpoint: ModelEndpoint, sdk: ModuleType, dialect: WireFormat) -> None:
        self._endpoint = endpoint
        self._sdk = sdk
        self._dialect = dialect
        self._scope = trio.CancelScope()
        self._failure: Exception | None = None

    async def run(self, model: str, request: ModelRequest, draft: ReplyBuilder) -> None:
        """Its errors hold the endpoint's words as they came."""
        try:
            with trio.move_on_after(REPLY_SECONDS) as deadline, self._scope:
                await self._converse(model, request, draft)
        except self._sdk.APIStatusError as error:
            raise self._refusal(error.response, error.body) from None
        except UnicodeEncodeError:  # The SDKs make headers of variables that we do not read.
            variables = f"{self._endpoint.prefix}_ variables"
            raise ModelError(f"a header is not ASCII. Check the {variables}") from None
        except (self._sdk.APIError, httpx2.HTTPError, OSError) as error:
            # All that may be missing after the reason for stopping is the usage.
            if not draft.is_whole:
                raise self._breakdown(error) from None
        if deadline.cancelled_caught:
            raise ModelError(f"its reply took more than {REPLY_SECONDS} s")
        if self._failure:
            raise self._failure

    async def _converse(self, model: str, request: ModelRequest, draft: ReplyBuilder) -> None:
        endpoint = self._endpoint
        async with self._client() as http:
            options = {
                # Given no key, the SDKs look for one in other places.
                "api_key": endpoint.key or "none",
                "base_url": endpoint.url,
                "default_headers": {"Accept-Encoding": "identity"},
                "timeout": httpx2.Timeout(endpoint.silence_seconds, connect=CONNECT_SECONDS),
                "max_retries": 0,
                "http_client": http,
            }
            async with self._dialect.send(self._sdk, options, model, request) as raw:
                async for event in httpx2.EventSource(raw.http_response, MAX_EVENT_BYTES):
                    if event.data and not self._scope.cancel_called:
                        self._take(event.data, draft)

    def _client(self) -> httpx2.AsyncClient:
        try:
            return httpx2.AsyncClient(
                verify=_tls(),
                trust_env=not _is_loopback(self._endpoint.url.host),
                follow_redirects=False,
                event_hooks={"response": [self._bound]},
            )
        except OSError as fault:
            why = f"the certificates cannot be loaded ({fault.strerror}). Check SSL_CERT_FILE"
        except (ValueError, ImportError, httpx2.InvalidURL):  # Their words may hold a password.
            why = (
                "a proxy variable is unusable. HTTPS_PROXY, HTTP_PROXY and ALL_PROXY take "
                "http://HOST:PORT, and NO_PROXY a list of hosts"
            )
        raise ModelError(why)

    def _take(self, data: str, draft: ReplyBuilder) -> None:
        try:
            if self._dialect.take(data, draft):
                self._stop(None)
        except (msgspec.DecodeError, RecursionError) as error:
            self._stop(ModelError(f"it sent a malformed event: {error}", is_transient=True))
        except Exception as error:
            # What the listener raises, such as a broken pipe, is no fault of the connection.
            self._stop(error)

    def _stop(self, failure: Exception | None) -> None:
        """Cancelling unwinds the nested generators of a response; `break` would abandon them."""
        if not self._scope.cancel_called:
            self._failure = failure
            self._scope.cancel()

    async def _bound(self, response: httpx2.Response) -> None:
        limit, excess = MAX_ERROR_BYTES, self._refusal(response, "")
        if response.is_success:
            kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
            if kind == "text/event-stream":
                limit = MAX_STREAM_BYTES
                excess = ModelError(f"its reply is longer than {limit} bytes")
            else:
                self._stop(self._refusal(response, f"it sent {kind or 'something'}, not events"))
        if response.headers.get("content-encoding", "identity").lower() != "identity":
            self._stop(self._refusal(response, "it sent compressed data, which was not asked for"))
        await trio.lowlevel.checkpoint()
        stream = cast(httpx2.AsyncByteStream, response.stream)
        response.stream = _BoundedByteStream(stream, limit, lambda: self._stop(excess))

    def _refusal(self, response: httpx2.Response, body: object) -> ModelError:
        return status_error(response.status_code, body, response.headers, self._endpoint.prefix)

    def _breakdown(self, error: BaseException) -> ModelError:
        endpoint = self._endpoint
        if isinstance(error, self._sdk.APIError):
            error = error.__cause__ or error
        host = endpoint.url.netloc.decode()
        match error:
            case httpx2.SSEError():
                return ModelError(f"it sent an event longer than {MAX_EVENT_BYTES} bytes")
            case httpx2.ConnectError() | httpx2.ConnectTimeout():
                cause = str(error) or "no answer"
                message = f"cannot connect to {host} ({cause}). Check {endpoint.prefix}_BASE_URL"
            case httpx2.TimeoutException():
                message = (
                    f"it was silent for {endpoint.silence_seconds:g} s (PLUGSUP_MODEL_TIMEOUT)"
                )
            case _:
                message = f"the connection to {host} broke: {str(error) or type(error).__name__}"
        return ModelError(message, is_transient=True)


@frozen
class _BoundedByteStream(httpx2.AsyncByteStream):
    stream: httpx2.AsyncByteStream
    limit: int
    on_excess: Callable[[], None]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for piece in self.stream:
            size += len(piece)
            if size > self.limit:
                self.on_excess()
            else:
                yield piece

    async def aclose(self) -> None:
        await self.stream.aclose()


@cache
def _tls() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _is_loopback(host: str) -> bool:
    """A proxy from the environment would reach its own loopback, not ours."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
