"""One HTTP request and its response, with a bound on what either may cost."""

from collections.abc import Mapping

import trio
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from supervisor.ipc import INVALID_REQUEST, OVER_BUDGET, BufferBudget, Error, Id
from supervisor.ipc.messages import encode_reply
from supervisor.settings import Limits
from supervisor.text import NestingMeter

# A client must send or take each piece within this time.
PIECE_BYTES = 64 * 1024
STALL_SECONDS = 30.0
# A client that is cut off while it still sends may never see why.
LINGER_SECONDS = 2.0
# The connection's state holds a function under this key, to call once its client is admitted.
ON_AUTHENTICATED = "on_authenticated"


class HttpRefusalError(Exception):
    """Ends a request with an HTTP status, and a JSON-RPC error that says why."""

    def __init__(self, status: int, error: Error | str, id: Id | None = None) -> None:
        self.status = status
        outcome = Error(INVALID_REQUEST, error) if isinstance(error, str) else error
        self.body = encode_reply(id, outcome)


class HttpExchange:
    """Wraps one request's ASGI calls. `headers` are added to its response, whoever sends it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request = Request(scope)
        self.receive = receive
        self.headers: dict[str, str] = {}
        self.status: int | None = None
        self._send = send
        self._is_request_read = False
        self._is_response_complete = False

    async def read(self, limits: Limits, budget: BufferBudget) -> bytes:
        """Read the whole body, or refuse one that is too long, too deep, too slow or cut short."""
        too_long = f"The body is longer than {limits.message_bytes} bytes (limits.message_bytes)"
        too_deep = f"The body nests deeper than {limits.nesting} levels (limits.nesting)"
        declared = self.request.headers.get("content-length", "")
        if declared.isdecimal() and float(declared) > limits.message_bytes:
            raise HttpRefusalError(413, too_long)
        body, nesting = bytearray(), NestingMeter()
        try:
            with trio.move_on_after(STALL_SECONDS) as timeout:
                while not self._is_request_read:
                    event = await self.receive()
                    self._is_request_read = not event.get("more_body")
                    if event["type"] == "http.disconnect":
                        raise HttpRefusalError(400, "The body was cut short")
                    piece = event["body"]
                    if len(body) + len(piece) > limits.message_bytes:
                        raise HttpRefusalError(413, too_long)
                    if nesting.feed(piece) > limits.nesting:
                        raise HttpRefusalError(400, too_deep)
                    if not budget.allows(len(piece), len(body)):
                        raise HttpRefusalError(503, OVER_BUDGET)
                    body += piece
                    budget.charge(len(piece))
                    if len(body) % PIECE_BYTES < len(piece):  # Another whole piece has come.
                        timeout.relative_deadline = STALL_SECONDS
                return bytes(body)
            raise HttpRefusalError(408, "The body came too slowly")
        finally:
            budget.charge(-len(body))
            body.clear()

    async def send(self, message: Message) -> None:
        """Like ASGI's `send`, but leave it to `finish` to end the response."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            ours = [(name.encode(), value.encode()) for name, value in self.headers.items()]
            await self._send({**message, "headers": [*message.get("headers", ()), *ours]})
        else:
            await self._send({**message, "more_body": True})
            self._is_response_complete = not message.get("more_body")

    async def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self.headers.update(headers)
        await self.send({"type": "http.response.start", "status": status})

    async def write(self, body: bytes, *, more: bool = False) -> None:
        await self.send({"type": "http.response.body", "body": body, "more_body": more})

    async def respond(self, status: int, body: bytes = b"", type: str = "application/json") -> None:
        await self.begin(status, {"content-type": type, "content-length": str(len(body))})
        await self.write(body)

    async def wait_until_gone(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
        self._is_request_read = True

    async def finish(self) -> None:
        """End the response, after discarding for a while a request body that was not read.

        Hypercorn reports a response's end as a disconnect, and waits until that is received.
        """
        if self._is_request_read:
            await self._end()
            return
        with trio.move_on_after(LINGER_SECONDS):
            while (await self.receive()).get("more_body"):
                pass
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.wait_until_gone)
            await self._end()
            nursery.cancel_scope.cancel()

    async def _end(self) -> None:
        if self._is_response_complete:
            await self._send({"type": "http.response.body"})
