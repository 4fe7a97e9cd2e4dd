"""The HTTP layer under the SDK: it guards what leaves, and takes the messages out of what comes."""

import math
import re
import shlex
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import suppress

import httpcore2
import httpx2
import trio
from mcp.client.oauth import Tokens
from mcp.client.streamable_http import MCP_SESSION_ID

from supervisor.bundle import RemoteServer
from supervisor.ipc import BufferBudget
from supervisor.remote.credentials import OAuthCredentials
from supervisor.remote.inbox import Inbox
from supervisor.remote.network import to_core_request, translate_http_errors
from supervisor.remote.outgoing import (
    CURRENT_OUTGOING,
    ExchangeError,
    OutgoingMessage,
    RemoteConnectionError,
    ResponseCutError,
)
from supervisor.remote.response import ResponseReader
from supervisor.text import printable

MAX_REDIRECTS = 5
MAX_URL_BYTES = 8192
# The SDK sends nothing else until a notification has been accepted.
ACCEPT_SECONDS = 10
FAREWELL_SECONDS = 1

JSON, EVENTS = "application/json", "text/event-stream"

# The methods whose errors are the caller's. The kernel quotes the others' in its verdicts.
_FOR_A_CALLER = re.compile(
    r"tools/call|prompts/get|resources/(read|subscribe|unsubscribe)|completion/complete"
)
_SCOPES = re.compile(r'\bscope="([ -!#-~]{1,200})"')


class GuardedTransport(httpx2.AsyncBaseTransport):
    def __init__(
        self,
        server: RemoteServer,
        headers: Mapping[bytes, bytes],
        bearer: OAuthCredentials | None,
        pool: httpcore2.AsyncConnectionPool,
        inbox: Inbox,
        message_bytes: int,
        end: Callable[[str], None],
    ) -> None:
        self._url = httpx2.URL(server.url)
        # In the old transport every reply comes on the one standing stream.
        self._is_sse = server.type == "sse"
        self._headers = headers
        self._bearer = bearer
        self._pool = pool
        self._inbox = inbox
        self._message_bytes = message_bytes
        self._budget = BufferBudget(2 * message_bytes)
        self._end = end
        self._has_stood = False
        self._has_ended = False

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        errand = CURRENT_OUTGOING.get()
        if errand is None or (request.method == "GET" and errand.id is None):
            errand = OutgoingMessage()  # The standing stream, or the farewell.
        patience = {"DELETE": FAREWELL_SECONDS, "POST": ACCEPT_SECONDS}.get(request.method)
        try:
            with trio.move_on_after(patience if patience and errand.id is None else math.inf):
                return await self._exchange(request, errand)
        except ExchangeError as error:
            await self._report(error, request, errand)
        # Any other answer to a POST would stop the SDK's old transport from sending, silently.
        return httpx2.Response(503 if request.method == "GET" else 202)

    async def _exchange(self, request: httpx2.Request, errand: OutgoingMessage) -> httpx2.Response:
        body = await self._send_logged_in(request, errand)
        try:
            if body.status < 300 and self._awaits_messages(request, errand):
                if body.kind != EVENTS and (body.kind != JSON or request.method == "GET"):
                    raise ExchangeError(f"it answered HTTP {body.status} with no MCP message")
                self._has_stood |= errand.id is None
                errand.redirects = 0
                # Read only when the SDK asks: by then it has noted the session's id.
                stream = _SdkStream(body, self._read(body, request, errand))
                shown = [pair for pair in body.headers.raw if pair[0].lower() == b"mcp-session-id"]
                shown.append((b"content-type", EVENTS.encode()))
                return httpx2.Response(200, headers=shown, stream=stream)
            response = await self._judge(body, request, errand)
            await body.drain()
        except BaseException:
            await body.close()
            raise
        await body.close()
        return response

    def _awaits_messages(self, request: httpx2.Request, errand: OutgoingMessage) -> bool:
        return request.method == "GET" or (errand.id is not None and not self._is_sse)

    async def _send_logged_in(
        self, request: httpx2.Request, errand: OutgoingMessage
    ) -> ResponseReader:
        """A 401 says that the request did not run, so it alone is followed by a second try."""
        bearer = self._bearer
        if not bearer or request.method == "DELETE":
            return await self._send(request, errand, bearer.tokens if bearer else None)
        tokens = await bearer.current()
        body = await self._send(request, errand, tokens)
        if body.status == 401:
            await body.close()
            if await bearer.renew(tokens):
                return await self._send(request, errand, bearer.tokens)
        return body

    async def _send(
        self, request: httpx2.Request, errand: OutgoingMessage, tokens: Tokens | None
    ) -> ResponseReader:
        url = self._within_origin(request.url, "", "it led")
        if errand.is_over or self._has_ended:
            raise ExchangeError("it is over")
        login = {b"authorization": f"Bearer {tokens.access_token}".encode()} if tokens else {}
        prepared = await to_core_request(request, url, {**self._headers, **login})
        with errand.unless_abandoned(), translate_http_errors():
            response = await self._pool.handle_async_request(prepared)
        return ResponseReader(response, errand, self._message_bytes, self._budget)

    async def _judge(
        self, body: ResponseReader, request: httpx2.Request, errand: OutgoingMessage
    ) -> httpx2.Response:
        """Deal with a response that is no success, or that only accepts a message."""
        status, said = body.status, f"it answered HTTP {body.status}"
        if status < 300:
            return httpx2.Response(202)
        if status in (307, 308) or (status in (301, 302, 303) and request.method == "GET"):
            location = body.headers.get("location", "")
            url = self._within_origin(request.url, location, "it redirected")
            errand.redirects += 1
            if errand.redirects > MAX_REDIRECTS:
                raise ExchangeError("it redirected too often")
            return httpx2.Response(status, headers={"location": str(url)})
        if request.method == "GET" and errand.id is None and not (self._has_stood or self._is_sse):
            # Servers that have no standing stream say so with all sorts of statuses.
            return httpx2.Response(405 if status < 500 else 503)
        # A legacy server may refuse the probe in any way.
        if status == 401 and errand.method != "server/discover":
            raise RemoteConnectionError(said + (self._bearer.remedy if self._bearer else ""))
        challenge = body.headers.get("www-authenticate", "")
        if status == 403 and self._bearer and "insufficient_scope" in challenge:
            held = self._bearer.tokens.scopes if self._bearer.tokens else ()
            wanted = found[1].split() if (found := _SCOPES.search(challenge)) else ["SCOPE"]
            scopes = shlex.quote(printable(" ".join(dict.fromkeys([*held, *wanted])), 500))
            command = f"{self._bearer.command} --scope {scopes}"
            raise ExchangeError(f"{said}, and wants more scopes. To give them, run `{command}`")
        in_session = MCP_SESSION_ID in request.headers and not errand.is_modern
        if status == 404 and (in_session or (self._is_sse and request.method == "POST")):
            raise RemoteConnectionError(f"its session has ended: {said}")
        if _FOR_A_CALLER.fullmatch(errand.method) and body.kind == JSON:
            with suppress(ExchangeError):
                await self._inbox.take(await body.whole(), errand)
        # Many servers say 400 for a session that they don't know.
        asks = self._awaits_messages(request, errand)
        if status == 400 and in_session and asks and not errand.is_over:
            raise RemoteConnectionError(f"its session has ended: {said}")
        raise ExchangeError(said)

    async def _read(
        self, body: ResponseReader, request: httpx2.Request, errand: OutgoingMessage
    ) -> AsyncGenerator[bytes, None]:
        """Give the messages to the inbox. Yield the rest: an endpoint, or where to resume."""
        try:
            if body.kind == JSON:
                await self._inbox.take(await body.whole(), errand)
                raise ExchangeError("its response holds no reply")
            while not errand.is_over and (event := await body.next_event()):
                if event.name == b"message":
                    await self._inbox.take(event.data, errand)
                elif event.name == b"endpoint" and self._is_sse:
                    endpoint = event.data.decode(errors="replace")
                    url = self._within_origin(request.url, endpoint, "its endpoint event led")
                    yield f"event: endpoint\ndata: {url}\n\n".encode()
                del event  # It must not outlast its share of the budget.
            if not errand.is_over:
                raise ResponseCutError("its event stream ended")
            await body.drain()
        except ExchangeError as error:
            resumable = body.kind == EVENTS and not (errand.is_modern or self._is_sse)
            if isinstance(error, ResponseCutError) and resumable and not errand.is_over:
                yield body.bookmark
                return
            await self._report(error, request, errand)

    async def _report(
        self, error: ExchangeError, request: httpx2.Request, errand: OutgoingMessage
    ) -> None:
        if isinstance(error, RemoteConnectionError) or (self._is_sse and request.method == "GET"):
            self._has_ended = True
            self._end(str(error))
        else:
            await self._inbox.fail(errand.id, str(error))

    def _within_origin(self, base: httpx2.URL, reference: str, how: str) -> httpx2.URL:
        """Headers and arguments were meant for one origin, so nothing goes to any other."""
        try:
            if len(reference) > MAX_URL_BYTES:
                raise ValueError
            url, ours = base.join(reference) if reference else base, self._url
            if (url.scheme, url.netloc, url.userinfo) == (ours.scheme, ours.netloc, b""):
                return url
            origin = printable(f"{url.scheme}://{url.netloc.decode()}", 100)
        except (httpx2.InvalidURL, ValueError):
            raise RemoteConnectionError(f"{how} to a malformed address") from None
        raise RemoteConnectionError(f"{how} to another origin, {origin}, which is not followed")


class _SdkStream(httpx2.AsyncByteStream):
    def __init__(self, body: ResponseReader, chunks: AsyncGenerator[bytes, None]) -> None:
        self._body = body
        self._chunks = chunks

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._chunks

    async def aclose(self) -> None:
        await self._chunks.aclose()
        await self._body.close()
