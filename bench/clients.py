"""A thin MCP client for each transport, which adds as little as possible to the figures."""

import itertools
import json
import socket
import subprocess
import time
from collections import deque
from collections.abc import Iterator

VERSION = "2025-06-18"
STATELESS_VERSION = "2026-07-28"
TIMEOUT = 60
# Some servers close a connection after five idle seconds.
KEEP_SECONDS = 2


class WrongReplyError(Exception):
    """A gateway or server did not answer as it should."""


class Client:
    """An MCP client. A subclass is the transport, with `write` and `read` for one message."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)

    def initialize(self) -> "Client":
        hello = {"capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
        self.ask("initialize", {"protocolVersion": VERSION, **hello})
        self.write({"jsonrpc": "2.0", "method": "notifications/initialized"})
        return self

    def send(self, method: str, params: dict) -> None:
        self.write({"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params})

    def receive(self) -> dict:
        while "method" in (message := self.read()):
            pass
        if "result" not in message:
            raise WrongReplyError(str(message)[:200])
        return message["result"]

    def ask(self, method: str, params: dict) -> dict:
        self.send(method, params)
        return self.receive()

    def tools(self) -> list[str]:
        names, params = [], {}
        while params is not None:
            page = self.ask("tools/list", params)
            names += [tool["name"] for tool in page["tools"]]
            params = {"cursor": page["nextCursor"]} if page.get("nextCursor") else None
        return names

    def echo_tools(self) -> list[str]:
        """The listed name of each server's `echo` tool."""
        names = self.tools()
        return sorted(name for name in names if name.endswith("echo") and not _is_policy_tool(name))


def _is_policy_tool(name: str) -> bool:
    return name.endswith(("send_echo", "delete_echo"))


class Stdio(Client):
    """MCP over a process's stdin and stdout."""

    def __init__(self, process: subprocess.Popen) -> None:
        super().__init__()
        self._input, self._output = process.stdin, process.stdout

    def write(self, message: dict) -> None:
        self._input.write(json.dumps(message).encode() + b"\n")
        self._input.flush()

    def read(self) -> dict:
        if not (line := self._output.readline()):
            raise WrongReplyError("it has exited")
        return json.loads(line)


class _Connection:
    """A bare HTTP/1.1 connection. `http.client` would take longer than the measured call."""

    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port), TIMEOUT)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file = self._socket.makefile("rb", 65536)
        self._host = f"127.0.0.1:{port}"
        self.headers: dict[bytes, bytes] = {}
        self.used_at = 0.0

    def request(self, line: str, headers: dict[str, str], body: bytes = b"") -> None:
        fields = {"host": self._host, "content-length": len(body), **headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self._socket.sendall(f"{line} HTTP/1.1\r\n{head}\r\n".encode() + body)
        self.used_at = time.monotonic()

    def response(self) -> Iterator[bytes]:
        """Read a response's head, and yield the pieces of its body."""
        status, self.headers = self._file.readline(), {}
        while line := self._file.readline().strip():
            name, _, value = line.partition(b":")
            self.headers[name.lower()] = value.strip()
        if not status.startswith(b"HTTP/1.1 20"):
            raise WrongReplyError(status.decode().strip() or "it has hung up")
        if b"transfer-encoding" not in self.headers:
            yield self._file.read(int(self.headers.get(b"content-length", 0)))
            return
        while size := int(self._file.readline(), 16):
            yield self._file.read(size)
            self._file.readline()
        self._file.readline()


def _events(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """The data of each server-sent event."""
    partial = b""
    for piece in pieces:
        *lines, partial = (partial + piece).split(b"\n")
        yield from (data for line in lines if line[:5] == b"data:" and (data := line[5:].strip()))


class Http(Client):
    """Streamable HTTP, with a connection for each request in flight."""

    def __init__(self, port: int, path: str, **headers: str) -> None:
        super().__init__()
        self._port, self._path = port, path
        self._headers = headers | {"content-type": "application/json"}
        self._headers["accept"] = "application/json, text/event-stream"
        self._idle: list[_Connection] = []
        self._busy: deque[_Connection] = deque()

    def write(self, message: dict) -> None:
        if self._idle and time.monotonic() - self._idle[-1].used_at > KEEP_SECONDS:
            self._idle.clear()
        connection = self._idle.pop() if self._idle else _Connection(self._port)
        connection.request(f"POST {self._path}", self._headers, json.dumps(message).encode())
        self._busy.append(connection)
        if "id" not in message:
            self._finish()

    def read(self) -> dict:
        body, headers = self._finish()
        if session := headers.get(b"mcp-session-id"):
            self._headers |= {"mcp-session-id": session.decode(), "mcp-protocol-version": VERSION}
        is_stream = b"event-stream" in headers[b"content-type"]
        return json.loads([*_events(iter([body]))][-1] if is_stream else body)

    def _finish(self) -> tuple[bytes, dict[bytes, bytes]]:
        self._idle.append(connection := self._busy.popleft())
        return b"".join(connection.response()), connection.headers


class StatelessHttp(Http):
    """Streamable HTTP in the modern era, which has no handshake and no session."""

    def initialize(self) -> Client:
        return self

    def send(self, method: str, params: dict) -> None:
        self._headers |= {"mcp-protocol-version": STATELESS_VERSION, "mcp-method": method}
        self._headers |= {"mcp-name": params["name"]} if "name" in params else {}
        meta = {"protocolVersion": STATELESS_VERSION, "clientCapabilities": {}}
        meta = {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
        super().send(method, {**params, "_meta": meta})


class Sse(Http):
    """The oldest transport: each POST is only accepted, and its reply comes on one stream."""

    def __init__(self, port: int, path: str) -> None:
        stream = _Connection(port)
        stream.request(f"GET {path}", {"accept": "text/event-stream"})
        self._stream = _events(stream.response())
        super().__init__(port, next(self._stream).decode())

    def read(self) -> dict:
        if "method" not in (message := json.loads(next(self._stream))):
            self._finish()
        return message
