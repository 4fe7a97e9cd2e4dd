"""Fuzz the egress proxy, from a request's head to its decision on the host. It connects nowhere."""

import random
import socket
from contextlib import nullcontext, suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

import h11

from supervisor.egress.allowlist import Allowlist, DeniedError
from supervisor.egress.hosts import check_host, format_host, parse_host
from supervisor.egress.http_stream import HttpStream
from supervisor.egress.messages import onward_request, read_target
from supervisor.egress.upstream import UpstreamProxy
from tests.fuzz.mutation import pieces

RANGES = [ip_network("192.0.2.0/24"), ip_network("2001:db8::/32")]
NARROW = Allowlist(["*.good.example", "one.example:8080", "192.0.2.0/24", "[2001:db8::]/32"])
WIDE = Allowlist(["*:*"])
UPSTREAM = UpstreamProxy("proxy.example", 3128, False, ())
SEEDS = [
    b"%s HTTP/1.1\r\nHost: other.example\r\n%s\r\n" % pair
    for pair in [
        (b"CONNECT api.good.example:443", b""),
        (b"CONNECT [2001:db8::1]:443", b""),
        (b"CONNECT 192.0.2.7:80", b"Proxy-Authorization: Basic eDp5\r\n"),
        (b"GET http://A.good.example./p?q=1", b"Connection: host, upgrade\r\nUpgrade: ws\r\n"),
        (b"POST http://one.example:8080", b"Content-Length: 2\r\nConnection: content-length\r\n"),
        (b"PUT https://[::ffff:192.0.2.7]?x", b"Transfer-Encoding: chunked\r\nA: b\r\n c\r\n"),
    ]
] + [b"GET http://xn--bcher-kva.good.example/ HTTP/1.0\n\n"]
WORDS = ["@bad.example", ".bad.example", "good.example", "0x", "0", "%2e", "::", ":80", "xn--", "_"]
WORDS += ["localhost", "//", "\\@", "3221225991", "%25x", "ffff:", "HTTP/1.0", "TRACE"]


class ReplayedStream:
    """A stream from which these chunks are received."""

    def __init__(self, chunks):
        self._chunks = iter(chunks)

    async def receive_some(self, _):
        return next(self._chunks, b"")


def check(data):
    _check_entry(data)
    at_once, cut = _read([data]), _read(pieces(data, random.Random(data)))
    # The caps are looked at between reads, so a head a little past one may get either answer.
    assert at_once == cut or 431 in (at_once, cut)
    if not isinstance(at_once, tuple):
        return False
    request, target = at_once
    hosts = [_admit(allowlist, target) for allowlist in (NARROW, WIDE)]
    if host := hosts[0]:
        assert (
            (str(host), target.port) == ("one.example", 8080)
            or (target.port in (80, 443) and str(host).endswith(".good.example"))
            or (target.port in (80, 443) and any(ip_address(host) in network for network in RANGES))
        )
    if not (host := hosts[0] or hosts[1]):
        return False
    assert parse_host(format_host(host)) == host
    if isinstance(host, str):
        with suppress(OSError):
            raise AssertionError(f"the C library reads {host} as {socket.inet_aton(host)}")
    url = request.target.decode() if target.scheme else "//" + request.target.decode()
    assert _host_and_port(url) == (host, target.port)
    for upstream in (None, UPSTREAM) if target.scheme else ():
        _check_onward(onward_request(request, target, upstream), target, host)
    return True


def _read(chunks):
    reading = HttpStream(h11.SERVER, ReplayedStream(chunks), nullcontext()).receive()
    try:
        try:
            reading.send(None)
        except StopIteration as done:
            event = done.value
        return (event, read_target(event)) if isinstance(event, h11.Request) else None
    except h11.RemoteProtocolError as error:
        return error.error_status_hint


def _admit(allowlist, target):
    try:
        return allowlist.admit(target.host, target.port)
    except DeniedError as error:
        denial = error.denial
    assert denial.host.isprintable()
    # The remedy that the user is shown must work.
    if denial.grants:
        Allowlist(denial.grants).admit(target.host, target.port)
    return None


def _host_and_port(url):
    parts = urlsplit(url)
    assert parts.username is None
    return parse_host(parts.hostname), parts.port or {"http": 80, "https": 443}[parts.scheme]


def _check_onward(onward, target, host):
    reader = h11.Connection(h11.SERVER, max_incomplete_event_size=10**6)
    reader.receive_data(h11.Connection(h11.CLIENT).send(onward))
    request = reader.next_event()
    assert reader.trailing_data[0] == b""
    (named,) = [value.decode() for name, value in request.headers if name == b"host"]
    assert _host_and_port(f"{target.scheme}://{named}") == (host, target.port)
    assert request.target.startswith((b"/", f"http://{named}/".encode()))
    assert b"proxy-authorization" not in dict(request.headers)


def _check_entry(data):
    """Read the same text as a `hosts` entry, where it need not be ASCII."""
    text = [*data.split(b" "), b""][1].decode(errors="replace")
    try:
        normal = check_host(text)
    except ValueError as error:
        normal, message = None, str(error)
    assert check_host(normal) == normal if normal else message.isprintable()
