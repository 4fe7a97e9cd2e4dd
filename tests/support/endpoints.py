"""Model endpoints on loopback, which speak the providers' wire formats and need no SDK.

    with Endpoint("openai", [("notes__add", {"text": "milk"}), "Done."]) as endpoint:
        run("--model", endpoint.model, env=endpoint.env)
        assert endpoint.requests[1]["messages"][-1]["role"] == "tool"

A step is a final answer, a (tool, arguments) pair, a list of those, a `Reply`, `BrokenReply`,
`ErrorStatus` or `RawResponse`, or a function from the request's body to a step.
One function can stand for all steps.
An endpoint runs in threads, so it serves sync and async tests alike. A request that breaks the
provider's rules gets a 400, as it would there, and fails the test when the block ends.
"""

import itertools
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from attrs import field, frozen

from tests.support.provider_formats import PROVIDER_FORMATS, sse_event

KEY = "sk-test-0123456789abcdef"


@frozen
class Reply:
    """Arguments that are a string go out as they are. An id of None is left out."""

    parts: object
    cut_off: bool = False
    ids: tuple = ()
    input_tokens: int = 100
    cached_tokens: int = 0
    output_tokens: int = 10


@frozen
class BrokenReply:
    """A reply without its last events. Then, by `how`: "drop", "end", "stall" or "error"."""

    step: object
    how: str = "drop"


@frozen
class ErrorStatus:
    code: int
    message: str = "it went wrong"
    headers: dict = field(factory=dict)


@frozen
class RawResponse:
    """A response of any bytes. `pieces` may be endless."""

    pieces: object
    code: int = 200
    headers: dict = field(factory=lambda: {"content-type": "text/event-stream"})


class Endpoint:
    """`requests` has each body decoded, `bodies` as it came. With `key=None` none is asked for."""

    def __init__(self, provider, steps=(), key=KEY):
        self.wire = PROVIDER_FORMATS[provider]
        self.key = key
        self.requests, self.bodies, self.headers, self.rejected = [], [], [], []
        self.closing = threading.Event()
        self._steps = itertools.repeat(steps) if callable(steps) else iter(steps)
        self._numbers = itertools.count(1)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.endpoint = self
        self.url = f"http://127.0.0.1:{self._server.server_port}{self.wire.root}"
        self.model = f"{provider}:test-model"
        self.env = {f"{provider.upper()}_BASE_URL": self.url}
        if key:
            self.env[f"{provider.upper()}_API_KEY"] = key

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()
        assert not self.rejected

    def step_for(self, path, headers, raw):
        if path != self.wire.path:
            return ErrorStatus(404, f"nothing is at {path}")
        given = headers["x-api-key"] or headers.get("authorization", "").removeprefix("Bearer ")
        if self.key and given != self.key:
            return ErrorStatus(401, f"Incorrect API key provided: {given[:8]}***{given[-4:]}")
        body = json.loads(raw)
        self.requests.append(body)
        self.bodies.append(raw)
        self.headers.append(headers)
        try:
            self.wire.check(body, headers)
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            self.rejected.append(error)
            return ErrorStatus(400, f"invalid request: {error!r}")
        step = next(self._steps, ErrorStatus(400, "the endpoint's script has no step left"))
        while callable(step):
            step = step(body)
        return step

    def events(self, step):
        """The events of a reply's content, and those that end it."""
        reply = step if isinstance(step, Reply) else Reply(step)
        parts = reply.parts if isinstance(reply.parts, list) else [reply.parts]
        ids = itertools.chain(reply.ids, (f"{self.wire.id_prefix}{n}" for n in self._numbers))
        calls = [
            (next(ids), tool, arguments if isinstance(arguments, str) else json.dumps(arguments))
            for tool, arguments in (part for part in parts if not isinstance(part, str))
        ]
        text = "".join(part for part in parts if isinstance(part, str))
        return list(self.wire.content(reply, text, calls)), list(self.wire.ending(reply, calls))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        endpoint = self.server.endpoint
        raw = self.rfile.read(int(self.headers["content-length"]))
        with suppress(ConnectionError):
            self.answer(endpoint, endpoint.step_for(self.path, self.headers, raw))

    def answer(self, endpoint, step):
        match step:
            case ErrorStatus(code, message, headers):
                body = json.dumps(endpoint.wire.error(code, message)).encode()
                self.send(
                    RawResponse([body], code, {"content-type": "application/json", **headers})
                )
            case RawResponse():
                self.send(step)
            case BrokenReply(inner, how):
                content, _ = endpoint.events(inner)
                if how == "error":
                    content.append(sse_event(endpoint.wire.error(529, "Overloaded")))
                self.send(RawResponse(content), is_whole=how in ("end", "error"))
                if how == "stall":
                    endpoint.closing.wait()
            case _:
                self.send(RawResponse(itertools.chain(*endpoint.events(step))))

    def send(self, raw, is_whole=True):
        self.send_response(raw.code)
        framing = {"transfer-encoding": "chunked", "connection": "close"}
        for name, value in (raw.headers | framing).items():
            self.send_header(name, value)
        self.end_headers()
        for piece in itertools.chain(raw.pieces, [b""] * is_whole):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
