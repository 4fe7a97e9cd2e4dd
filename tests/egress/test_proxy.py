"""The proxy and the forwards, as a child's clients meet them."""

import errno
import http.client
import socket
import ssl
import subprocess
import sys
import urllib.error
import urllib.request

import h11
import pytest
import trio
import trio.testing

from supervisor.egress import Allowlist, serving
from supervisor.egress.dialer import Dialer
from supervisor.egress.serving import serve_egress
from tests.egress.mocks import (
    PUBLIC,
    CannedServer,
    OriginServer,
    behind_tls,
    echo,
    read_all,
    read_until,
)

GET = b"GET http://api.test/ HTTP/1.1\r\nHost: api.test\r\n"
POST = b"POST http://api.test/ HTTP/1.1\r\nHost: api.test\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
CONNECT = b"CONNECT api.test:443 HTTP/1.1\r\nHost: api.test:443\r\n\r\n"


async def fetch(proxy, url, data=None, context=None):
    context = context or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    request = urllib.request.Request(url, data)
    request.set_proxy(f"127.0.0.1:{proxy}", "http")

    def run():
        try:
            reply = urllib.request.build_opener(*handlers).open(request, timeout=20)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.read()

    return await trio.to_thread.run_sync(run)


async def test_urllib_reaches_a_granted_host_and_is_told_how_to_get_another(net):
    origin = net.serve(OriginServer(), 80)
    body = bytes(range(256)) * 4096
    proxy = net.proxy("api.test")
    assert await fetch(proxy, "http://api.test/a?b=c", body) == (200, b"got " + body)
    status, text = await fetch(proxy, "http://other.test/", body)
    assert (status, [target for target, _ in origin.requests]) == (403, ["/a?b=c"])
    assert b"plugsup grant PLUGIN --host other.test\n" in text
    assert await fetch(net.proxy(*net.denials[0].grants), "http://other.test") == (200, b"got ")


async def test_tls_passes_through_and_a_refused_tunnel_says_why(net, ca):
    net.serve(behind_tls(ca.server, OriginServer()), 443)
    context = ssl.create_default_context(cafile=ca.file)
    assert await fetch(net.proxy("*"), "https://api.test/", b"x", context) == (200, b"got x")
    with pytest.raises(OSError, match=r"403 plugsup: api\.test:443 is refused: it is not granted"):
        await fetch(net.proxy(), "https://api.test/", b"x", context)


async def test_an_https_url_is_fetched_with_the_certificate_checked(net, ca):
    net.serve(behind_tls(ca.server, OriginServer()), 443)
    request = b"GET https://%s/ HTTP/1.1\r\nHost: x\r\n\r\n"
    trusting = net.proxy("*", environ={"SSL_CERT_FILE": ca.file})
    assert (await net.ask(trusting, request % b"api.test")).endswith(b"got ")
    assert b"502 plugsup: TLS" in await net.ask(trusting, request % b"other.test")
    assert b"502 plugsup: TLS" in await net.ask(net.proxy("*"), request % b"api.test")


async def test_a_child_never_learns_a_private_address(net):
    net.names["api.test"] = ["10.0.0.5"]
    refused = await net.ask(net.proxy("*"), CONNECT)
    failed = await net.ask(net.proxy("*", "10.0.0.0/8"), CONNECT)
    assert b"403 plugsup: api.test:443 is refused: it resolves to an address" in refused
    assert b"502 plugsup: Connection refused" in failed
    assert b"10.0" not in refused + failed
    assert [denial.grants for denial in net.denials] == [("10.0.0.5:443",)]


async def test_the_host_header_is_the_checked_host_and_proxy_headers_stop_here(net):
    origin = net.serve(OriginServer(), 8080)
    await net.ask(
        net.proxy("api.test:8080"),
        b"POST http://API.test.:8080?q HTTP/1.1\r\nHost: other.test\r\nProxy-Authorization: x\r\n"
        b"Connection: X-Hop, Content-Length\r\nX-Hop: 1\r\nX-Kept: 1\r\nContent-Length: 1\r\n\r\nx",
    )
    kept = {b"x-kept": b"1", b"content-length": b"1", b"connection": b"close"}
    assert origin.requests == [("/?q", {b"host": b"api.test:8080", **kept})]


@pytest.mark.parametrize("header", [b"", b"Connection: Upgrade\r\nUpgrade: websocket\r\n"])
async def test_a_second_request_on_a_connection_goes_nowhere(net, header):
    origin = net.serve(OriginServer(), 80)
    both = GET + header + b"\r\nGET http://other.test/ HTTP/1.1\r\nHost: other.test\r\n\r\n"
    reply = await net.ask(net.proxy("api.test"), both)
    assert (reply.count(b"200 OK"), len(origin.requests)) == (1, 1)
    assert b"Connection: close" in reply
    direct = await net.open(net.routes[PUBLIC, 80][1], both)
    await direct.send_eof()
    assert (await read_all(direct)).count(b"200 OK") == 2


async def test_http_client_streams_a_body(net):
    net.serve(OriginServer(), 80)
    client = http.client.HTTPConnection("127.0.0.1", net.proxy("api.test"), timeout=20)
    pieces = [b"a", b" " * 50_000, b"\n" * 50_000, b"z"]

    def post():
        client.request("POST", "http://api.test/", iter(pieces))
        with client.getresponse() as reply:
            return reply.read()

    assert await trio.to_thread.run_sync(post) == b"got " + b"".join(pieces)


async def test_bodies_flow_both_ways_before_either_ends(net):
    async def copy(stream):
        await stream.send_all(await read_until(stream, b"one\r\n"))
        await stream.send_all(await read_until(stream))

    net.serve(CannedServer(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n" + CHUNKED, copy), 80)
    stream = await net.open(net.proxy("api.test"), POST + b"Expect: 100-continue\r\n" + CHUNKED)
    assert await read_until(stream) == b"HTTP/1.1 100 Continue\r\n\r\n"
    await stream.send_all(b"3\r\none\r\n")
    assert (await read_until(stream, b"one\r\n")).startswith(b"HTTP/1.1 200")
    await stream.send_all(b"0\r\n\r\n")
    assert await read_all(stream) == b"0\r\n\r\n"


async def test_a_child_that_leaves_a_stream_is_seen_to_leave(net):
    async def until_eof(stream):
        await read_all(stream)
        await stream.send_all(b"saw the end")

    net.serve(CannedServer(b"HTTP/1.0 200 OK\r\n\r\n", until_eof), 80)
    stream = await net.open(net.proxy("api.test"), b"GET http://api.test/ HTTP/1.0\r\n\r\n")
    await read_until(stream)
    await stream.send_eof()
    assert await read_all(stream) == b"saw the end"


async def test_a_websocket_upgrade_becomes_a_raw_stream(net):
    upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    origin = net.serve(CannedServer(b"HTTP/1.1 101 Go\r\n" + upgrade + b"first ", echo), 80)
    stream = await net.open(net.proxy("api.test"), GET + upgrade + b"early")
    assert await read_until(stream) == b"HTTP/1.1 101 Go\r\n" + upgrade
    await stream.send_all(b" late")
    await stream.send_eof()
    assert await read_all(stream) == b"first hello early late bye"
    assert origin.heads[0].endswith(upgrade)


async def test_a_tunnel_keeps_early_bytes_and_passes_on_a_half_close(net):
    net.serve(echo, 443)
    stream = await net.open(net.proxy("api.test"), CONNECT + b"x" * 5000)
    await stream.send_eof()
    assert (await read_until(stream)).startswith(b"HTTP/1.1 200")
    assert await read_all(stream) == b"hello " + b"x" * 5000 + b" bye"


async def test_a_granted_loopback_port_is_plain_tcp(net, nursery):
    """With the real connector, which is given only the mock's own address."""
    net.serve(echo, 1)
    where, inside = net.routes[PUBLIC, 1], net.listen()
    dialer = Dialer(Allowlist([f"127.0.0.1:{where[1]}"]), {"all_proxy": "socks5://unused"}, print)
    nursery.start_soon(serve_egress, dialer, net.listen(), {where: inside})
    stream = await net.open(inside.getsockname()[1], b"\0\xff")
    await stream.send_eof()
    assert await read_all(stream) == b"hello \0\xff bye"


@pytest.mark.parametrize(("entry", "reply"), [("localhost:5432", b"hello "), ("[::1]:5432", b"")])
async def test_a_forward_of_localhost_finds_a_server_on_either_address(net, entry, reply):
    net.serve(echo, 5432, "127.0.0.1")
    inside = net.listen()
    net.proxy(entry, forwards={("::1", 5432): inside})
    assert await (await net.open(inside.getsockname()[1])).receive_some() == reply


BAD_REQUESTS = {
    "not HTTP": (b"\x16\x03\x01\x02\x00", 400),
    "no URL": (b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n", 400),
    "user name": (b"GET http://api.test@other.test/ HTTP/1.0\r\n\r\n", 400),
    "other scheme": (b"GET ftp://api.test/ HTTP/1.0\r\n\r\n", 400),
    "no port": (b"CONNECT api.test HTTP/1.0\r\n\r\n", 400),
    "two hosts": (GET + b"Host: other.test\r\n\r\n", 400),
    "two lengths": (POST + b"Content-Length: 1\r\n" + CHUNKED, 400),
    "trace": (b"TRACE http://api.test/ HTTP/1.0\r\n\r\n", 501),
    "backslash": (b"HEAD http://other.test\\.api.test/ HTTP/1.0\r\n\r\n", 403),
    "high port": (b"CONNECT api.test:65979 HTTP/1.0\r\n\r\n", 403),
    "long head": (GET + b"A: " + b"a" * 40_000 + b"\r\n\r\n", 431),
    "many lines": (GET + b"A: a\r\n" * 2000 + b"\r\n", 431),
    "slow to parse": (GET + b"A:" + b" " * 1000 + b"\0\r\n\r\n", 431),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
async def test_a_bad_request_is_refused_and_the_next_is_served(net, name):
    request, status = BAD_REQUESTS[name]
    net.serve(OriginServer(), 80)
    proxy = net.proxy("*:*")
    assert (await net.ask(proxy, request)).startswith(b"HTTP/1.1 %d plugsup: " % status)
    assert net.dialed == []
    assert (await net.ask(proxy, GET + b"A: " + b"a " * 15_000 + b"\r\n\r\n")).endswith(b"got ")


@pytest.mark.parametrize("body", [b"1;" + b" " * 1000 + b"\nx\r\n", b"0\r\nA:" + b"\t" * 1000])
async def test_chunk_lines_that_are_slow_to_parse_are_refused_too(net, body):
    net.serve(OriginServer(), 80)
    assert b" 431 " in await net.ask(net.proxy("*"), POST + CHUNKED + body)


@pytest.mark.parametrize("reply", [b"", b"junk\r\n\r\n", b"HTTP/1.1 101 Unasked\r\n\r\n"])
async def test_a_server_that_talks_nonsense_is_a_bad_gateway(net, reply):
    net.serve(CannedServer(reply), 80)
    assert (await net.ask(net.proxy("*"), GET + b"\r\n")).startswith(b"HTTP/1.1 502")


async def test_an_answer_that_breaks_off_does_not_look_whole(net):
    net.serve(CannedServer(b"HTTP/1.1 200 OK\r\n" + CHUNKED + b"3\r\none\r\n"), 80)
    with pytest.raises(http.client.IncompleteRead):
        await fetch(net.proxy("*"), "http://api.test/")


async def test_a_head_that_never_ends_is_timed_out(net, mock_clock):
    stream = await net.open(net.proxy(), GET)
    mock_clock.autojump_threshold = 0.02
    assert (await read_all(stream)).startswith(b"HTTP/1.1 408")


async def test_only_a_half_closed_connection_is_ended_by_silence(net, mock_clock):
    async def silent(stream):
        await trio.sleep_forever()

    net.serve(silent, 443)
    stream = await net.open(net.proxy("*"), CONNECT)
    await read_until(stream)
    mock_clock.autojump_threshold = 0.02
    with trio.move_on_after(86_400) as day:
        await stream.receive_some()
    assert day.cancelled_caught
    await stream.send_eof()
    assert await read_all(stream) == b""


async def test_connections_past_the_limit_wait_their_turn(net, monkeypatch):
    monkeypatch.setattr(serving, "MAX_CONNECTIONS", 2)
    proxy = net.proxy()
    idle = [await net.open(proxy) for _ in range(2)]
    third = await net.open(proxy, CONNECT)
    await trio.testing.wait_all_tasks_blocked(0.05)
    assert net.denials == []
    await idle[0].aclose()
    assert b" 403 " in await read_all(third)


async def test_a_child_that_does_not_read_holds_the_server_back(net):
    sent = 0

    async def flood(stream):
        nonlocal sent
        while sent < 128:
            await stream.send_all(bytes(1 << 20))
            sent += 1

    net.serve(flood, 443)
    stream = await net.open(net.proxy("*"), CONNECT)
    await read_until(stream)
    await trio.testing.wait_all_tasks_blocked(0.1)
    held = sent
    assert held < 128
    while sent == held:
        assert await stream.receive_some()


async def test_a_failed_accept_is_tried_again(net, nursery):
    errors = [OSError(errno.EMFILE, "Too many open files")]

    class Starved(socket.socket):
        def accept(self):
            if errors:
                raise errors.pop()
            return super().accept()

    net.sockets.append(listener := Starved(fileno=net.listen().detach()))
    nursery.start_soon(serve_egress, net.dialer(), listener, {})
    assert b" 403 " in await net.ask(listener.getsockname()[1], CONNECT)
    assert not errors


async def test_a_bug_costs_one_connection(net, monkeypatch, caplog):
    proxy = net.proxy()
    with monkeypatch.context() as patch:
        patch.setattr(h11.Connection, "next_event", None)
        assert await net.ask(proxy, b"") == b""
    assert b" 403 " in await net.ask(proxy, CONNECT)
    assert "the egress proxy failed with an unexpected error:\nTypeError" in caplog.text
    assert "in receive" in caplog.text
    caplog.clear()


async def test_cancelling_closes_both_ends_but_not_the_listener(net):
    ended, listener = trio.Event(), net.listen()

    async def server(stream):
        await read_all(stream)
        ended.set()

    net.serve(server, 443)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(serve_egress, net.dialer("*"), listener, {})
        stream = await net.open(listener.getsockname()[1], CONNECT)
        await read_until(stream)
        nursery.cancel_scope.cancel()
    await ended.wait()
    assert await read_all(stream) == b""
    assert listener.fileno() != -1


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, supervisor.egress.serving; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"h11", "psutil", "urllib.request"} & set(loaded)
