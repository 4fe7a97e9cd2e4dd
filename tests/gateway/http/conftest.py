"""The HTTP front in this process, and a client that can send it anything."""

import json
import os
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import h11
import pytest
import trio

from supervisor.daemon.lifecycle import for_many_clients
from supervisor.embed import KernelOptions, assemble
from supervisor.gateway.http import HttpOptions, serve_http
from supervisor.telemetry import Meter
from tests.support.client import MODERN, TIMEOUT

META = "io.modelcontextprotocol/"


class Response:
    """An HTTP response, which is read only as far as a test asks."""

    def __init__(self, stream):
        self.stream = stream
        self.http = h11.Connection(h11.CLIENT)
        self.unread = b""

    async def _event(self):
        with trio.fail_after(TIMEOUT):
            while (event := self.http.next_event()) is h11.NEED_DATA:
                self.http.receive_data(await self.stream.receive_some())
        return event

    async def begun(self):
        head = await self._event()
        self.status = head.status_code
        self.headers = {name.decode(): value.decode() for name, value in head.headers}
        return self

    async def body(self):
        while isinstance(event := await self._event(), h11.Data):
            self.unread += event.data
        return self.unread

    async def line(self):
        """The next message, as it was sent."""
        if self.headers["content-type"] == "application/json":
            return await self.body()
        while True:
            while b"\n" not in self.unread:
                self.unread += (await self._event()).data
            line, _, self.unread = self.unread.partition(b"\n")
            if line.startswith(b"data: "):
                return line[6:]

    async def message(self):
        return json.loads(await self.line())

    async def text(self):
        return (await self.message())["result"]["content"][0]["text"]

    async def is_cut(self):
        try:
            await self.body()
        except (h11.RemoteProtocolError, trio.BrokenResourceError):
            return True
        return False


class RawHttpClient:
    """An HTTP client that can send anything, on a connection for each request."""

    def __init__(self, url, token=None):
        self.port = urlsplit(url).port
        self.headers = {
            "host": f"127.0.0.1:{self.port}",
            "accept": "application/json, text/event-stream",
            "content-type": "application/json",
            "authorization": token and f"Bearer {token}",
        }
        self.url, self.token, self.is_legacy, self.streams = url, token, False, []

    def other(self, token=None):
        client = RawHttpClient(self.url, token or self.token)
        client.streams = self.streams
        return client

    async def dial(self):
        self.streams.append(await trio.open_tcp_stream("127.0.0.1", self.port))
        return self.streams[-1]

    async def start(self, method="POST", body=b"", path="/mcp", whole=True, **headers):
        given = self.headers | {"content-length": str(len(body))}
        given |= {name.replace("_", "-"): value for name, value in headers.items()}
        pairs = [pair for pair in given.items() if pair[1] is not None]
        response = Response(await self.dial())
        events = [h11.Request(method=method, target=path, headers=pairs), h11.Data(body)]
        for event in events + [h11.EndOfMessage()] * whole:
            await response.stream.send_all(response.http.send(event))
        return response

    async def fetch(self, *arguments, **headers):
        return await (await self.start(*arguments, **headers)).begun()

    async def status(self, *arguments, **headers):
        return (await self.fetch(*arguments, **headers)).status

    async def post(self, **message):
        return await self.fetch("POST", json.dumps({"jsonrpc": "2.0", **message}).encode())

    def compose(self, method, id=1, capabilities=None, **params):
        """A request's body and headers."""
        headers = {}
        if not self.is_legacy:
            meta = {
                META + "protocolVersion": MODERN,
                META + "clientCapabilities": capabilities or {},
            }
            params["_meta"] = meta | params.get("_meta", {})
            headers = {"mcp_protocol_version": MODERN, "mcp_method": method}
            headers["mcp_name"] = params.get("name")
        request = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
        return json.dumps(request).encode(), headers

    async def send(self, method, headers=None, **params):
        body, usual = self.compose(method, **params)
        return await self.start("POST", body, **usual | (headers or {}))

    async def ask(self, method="server/discover", **params):
        return await (await self.send(method, **params)).begun()

    async def begin(self, code, **params):
        return await self.send("tools/call", name="p__run", arguments={"code": code}, **params)

    async def call(self, code="", **params):
        return await (await self.begin(code, **params)).begun()

    async def session(self, **capabilities):
        """Another client, in a legacy session."""
        legacy = self.other()
        legacy.is_legacy = True
        hello = {"protocolVersion": "2025-11-25", "capabilities": capabilities}
        greeting = await legacy.post(id=0, method="initialize", params=hello)
        legacy.initialize_result = greeting.status
        if greeting.status == 200:
            await greeting.body()
            legacy.headers["mcp-session-id"] = greeting.headers["mcp-session-id"]
            assert (await legacy.post(method="notifications/initialized")).status == 202
        return legacy


@pytest.fixture
def http_client():
    """Makes clients, and closes what they leave open."""
    made = []

    def http_client(url, token=None):
        made.append(RawHttpClient(url, token))
        return made[-1]

    yield http_client
    for stream in (each for client in made for each in client.streams):
        if stream.socket.fileno() >= 0:
            os.close(stream.socket.detach())


@pytest.fixture
def token(bench):
    return lambda *arguments: bench.manage("token", "create", *arguments).stdout.strip()


@pytest.fixture
def front(bench, http_client, token):
    """The front in this process, on a real kernel. Yields a client with a token, and `.kernel`."""

    @asynccontextmanager
    async def front(config="", plugin=None, settings=None, **options):
        bench.plugin(**plugin or {})
        bench.configure(config, p=settings or {})
        kernel = assemble(for_many_clients(KernelOptions()))
        value = token("first") if options.get("require_token", True) else None
        async with kernel.running(), trio.open_nursery() as nursery:
            url = await nursery.start(
                serve_http, kernel, Meter(kernel), HttpOptions("0", **options)
            )
            client = http_client(url, value)
            client.kernel = kernel
            yield client
            nursery.cancel_scope.cancel()

    return front
