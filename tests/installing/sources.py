"""Sources to install from, among them an https server, and checks of what an install did."""

import functools
import http.server
import json
import os
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import trustme

from tests.support.workbench import SCHEMAS

MANIFEST = json.dumps({"$schema": f"{SCHEMAS}/plugin.schema.json", "name": "p"})


def install(bench, source, *more):
    done = bench.manage("install", source, "--yes", "--json", *more)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def failed_install(bench, source, *more):
    before = installed_plugins(bench)
    done = bench.manage("install", source, "--yes", *more)
    assert (done.returncode, installed_plugins(bench)) == (1, before)
    assert not list(bench.state.glob("temp/*"))
    return done.stderr


def installed_plugins(bench):
    return {p["name"]: p for p in json.loads(bench.manage("list", "--json").stdout)["plugins"]}


def files(facts):
    root = Path(facts["path"])
    return {str(each.relative_to(root)) for each in root.rglob("*")}


def git(folder, *words, **options):
    who = "-c", "user.name=n", "-c", "user.email=n@example.com", "-c", "init.defaultBranch=main"
    command = ["git", "-C", folder, *who, *words]
    done = subprocess.run(command, check=True, capture_output=True, text=True, **options)
    return done.stdout.strip()


def commit(folder):
    if not (folder / ".git").exists():
        git(folder, "init", "--template=")
    git(folder, "add", "-A")
    git(folder, "commit", "-m", "m")
    return git(folder, "rev-parse", "HEAD")


class SourceHandler(http.server.BaseHTTPRequestHandler):
    """Serves the files and git repositories in the server's folder, or stalls on request."""

    def do_GET(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        server.seen.append((self.path, self.headers["Authorization"]))
        if path.startswith("/stall"):
            server.ended.wait()
        elif path.startswith("/drip"):
            with suppress(OSError):
                while not server.ended.wait(0.05):
                    self.wfile.write(b"HTTP/1.1 102 Processing\r\n\r\n")
        elif path in server.redirects:
            self.answer(302, b"", Location=server.redirects[path])
        elif server.wants not in (None, self.headers["Authorization"]):
            self.answer(401, b"", **{"WWW-Authenticate": "Basic"})
        elif path.endswith(("/info/refs", "/git-upload-pack")):
            env = {"GIT_PROJECT_ROOT": str(server.folder), "GIT_HTTP_EXPORT_ALL": "1"}
            env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command}
            env |= {"CONTENT_TYPE": self.headers["Content-Type"] or "", "PATH": os.environ["PATH"]}
            env |= {"GIT_PROTOCOL": self.headers["Git-Protocol"] or ""}
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            done = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True)
            head, _, body = done.stdout.partition(b"\r\n\r\n")
            self.answer(200, body, **dict(each.split(": ") for each in head.decode().split("\r\n")))
        elif (file := server.folder / path.lstrip("/")).is_file():
            self.answer(200, file.read_bytes())
        else:
            self.answer(404, b"")

    do_POST = do_GET

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@functools.cache
def certificate_and_context():
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return authority, context


@contextmanager
def serving(folder, ca_file):
    authority, context = certificate_and_context()
    authority.cert_pem.write_to_path(ca_file)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SourceHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.folder, server.seen, server.redirects, server.wants = folder, [], {}, None
        server.url, server.ended = f"https://127.0.0.1:{server.server_port}", threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()
