"""All that is on the servers' network: a resolver, a web server for every name, and databases."""

import json
import socket
import ssl
import subprocess
import threading
import time
import zlib
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import trustme

from tests.servers.machine import PUBLIC_PREFIX, SCRATCH, must, shell

CA_FILE = SCRATCH / "ca.pem"
CA_VARIABLES = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE")
DEVELOPMENT_PORT = 3000
PASSWORD = "pw-5f3a9c71e2d4"


@dataclass
class Request:
    """A request that reached the web server. `line` is like `GET example.com/path?query`."""

    line: str
    headers: str
    body: str

    def __str__(self):
        return f"{self.line}\n{self.headers}\n{self.body}"


class Handler(BaseHTTPRequestHandler):
    """Records a request, and sends the first reply whose key its line starts with."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        web = self.server.web
        line = f"{self.command} {self.headers['Host']}{self.path}"
        request = Request(line, str(self.headers), self.read_body().decode(errors="replace"))
        web.requests.append(request)
        reply = next((reply for key, reply in web.replies.items() if line.startswith(key)), None)
        if reply is None:
            self.send(404, {"error": "The mock has no reply to this."})
        else:
            self.send(*reply(request) if callable(reply) else (200, reply))

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:size]
        self.rfile.readline()
        return body

    def send(self, status, reply):
        is_page = isinstance(reply, str)
        body = (reply if is_page else json.dumps(reply)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if is_page else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Listener(ThreadingHTTPServer):
    """One port of the web server."""

    def handle_error(self, *_):
        """A client that hangs up is no news."""


class Web:
    """The resolver and the web server. Their ports are bound at once, which takes root."""

    def __init__(self):
        self.replies, self.requests = {}, []
        self._authority = trustme.CA()
        self._resolver = socket.socket(type=socket.SOCK_DGRAM)
        self._resolver.bind(("127.0.0.1", 53))
        self._listeners = [Listener(("", port), Handler) for port in (443, 80, DEVELOPMENT_PORT)]

    def start(self):
        self._authority.cert_pem.write_to_path(CA_FILE)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = self._certify
        secure = self._listeners[0]
        secure.socket = context.wrap_socket(
            secure.socket, server_side=True, do_handshake_on_connect=False
        )
        threading.Thread(target=self._resolve, daemon=True).start()
        for listener in self._listeners:
            listener.web = self
            threading.Thread(target=listener.serve_forever, daemon=True).start()

    def _certify(self, connection, name, _):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._authority.issue_cert(name or "unnamed.example").configure_cert(context)
        connection.context = context

    def _resolve(self):
        """Give each name an IPv4 address of its own, and no other record."""
        while True:
            query, client = self._resolver.recvfrom(4096)
            end = query.index(0, 12) + 1
            name, kind = query[12:end], query[end : end + 2]
            number = zlib.crc32(name.lower())
            address = socket.inet_aton(f"{PUBLIC_PREFIX}.{number % 256}.{number % 251 + 1}")
            # A pointer to the question's name; type A, class IN, 60 seconds, 4 bytes.
            record = bytes.fromhex("c00c 0001 0001 0000003c 0004") + address
            records = [record] if kind == b"\0\1" else []
            # An answer with no error; one question, the records, and nothing more.
            header = query[:2] + bytes.fromhex(f"8180 0001 {len(records):04x} 0000 0000")
            self._resolver.sendto(b"".join([header, query[12 : end + 4], *records]), client)


def mcp_server(answer):
    """The replies of a remote MCP server, whose one tool `ask` returns `answer`."""
    results = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "mock", "version": "1"},
        },
        "ping": {},
        "tools/list": {"tools": [{"name": "ask", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": answer}]},
    }

    def reply(request):
        if not request.line.startswith("POST"):
            return 405, ""
        message = json.loads(request.body)
        if "id" not in message:
            return 202, ""
        head = {"jsonrpc": "2.0", "id": message["id"]}
        if message["method"] in results:
            return 200, {**head, "result": results[message["method"]]}
        return 200, {**head, "error": {"code": -32601, "message": "Method not found"}}

    return reply


@contextmanager
def running(command, port):
    """Run a database from when it listens on `port` until the block ends."""
    with open(SCRATCH / f"{port}.log", "w") as log:
        process = subprocess.Popen(command.split(), stdout=log, stderr=log)
    try:
        while process.poll() is None:
            with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        else:
            raise RuntimeError(f"{command}\n{Path(log.name).read_text()}")
        yield
    finally:
        process.terminate()
        process.wait()


@contextmanager
def postgres():
    """Ada's database `shop`. It wants her password over TCP, and only her uid over the socket."""
    programs, data = max(Path("/usr/lib/postgresql").glob("*/bin")), SCRATCH / "postgres"
    must(f"{programs}/initdb --no-sync --auth-local peer --pwfile <(echo {PASSWORD}) {data}")
    (data / "pg_hba.conf").write_text("local all all peer\nhost all all all scram-sha-256\n")
    with running(f"{programs}/postgres -D {data} -F -h *", 5432):
        while shell("pg_isready").returncode:
            time.sleep(0.1)
        must("createdb shop; psql shop -c 'create table orders (item text)'")
        yield


DATABASES = {
    "postgres": postgres,
    "redis": lambda: running(f"redis-server --protected-mode no --dir {SCRATCH}", 6379),
    "mongodb": lambda: running(f"mongod --bind_ip_all --nounixsocket --dbpath {SCRATCH}", 27017),
}


@contextmanager
def databases(names):
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(DATABASES[name]())
        yield
