"""Which requests the HTTP front admits: tokens, hosts, origins and connections."""

import socket

import pytest
import trio

from supervisor.daemon.lifecycle import for_many_clients
from supervisor.embed import KernelOptions, assemble
from supervisor.gateway.http import HttpOptions, serve_http


async def test_only_health_is_served_without_a_token(front):
    async with front() as web:
        for path, method in ("/metrics", "GET"), ("/mcp", "POST"), ("/mcp", "GET"):
            for given in (
                None,
                "Bearer",
                f"Bearer {web.token}x",
                f"Basic {web.token}",
                b"Bearer \xe9",
            ):
                refusal = await web.fetch(method, path=path, authorization=given)
                assert (refusal.status, refusal.headers["www-authenticate"][:6]) == (401, "Bearer")
        assert await web.status("POST", b" " * 3_000_000, authorization=None) == 401
        health = await web.fetch("GET", path="/health", authorization=None, host="probe.example")
        assert (health.status, await health.body()) == (200, b"ok\n")
        assert "server" not in health.headers
        assert b"plugsup_" in await (await web.fetch("GET", path="/metrics")).body()
        assert (await web.ask()).status == 200
        assert [await web.status("GET", path="/"), await web.status("PUT")] == [404, 405]


async def test_host_and_origin_are_checked_even_with_tokens_off(front):
    allowed = {"origins": ("https://app.example",), "hosts": ("mcp.example",)}
    async with front(require_token=False, **allowed) as web:
        for header, value, status in [
            ("host", "evil.example", 421),
            ("host", f"localhost.evil.example:{web.port}", 421),
            ("host", "mcp.example:8443", 200),
            ("host", "localhost", 200),
            ("origin", "https://evil.example", 403),
            ("origin", "null", 403),
            ("origin", "http://localhost:1", 403),
            ("origin", f"http://localhost:{web.port}", 200),
            ("origin", "https://app.example", 200),
        ]:
            assert (await web.ask(headers={header: value})).status == status, value
            assert await web.status("GET", path="/metrics", **{header: value}) == status
        asking = {"access_control_request_headers": "authorization"}
        preflight = await web.fetch("OPTIONS", origin="https://app.example", **asking)
        assert preflight.headers["access-control-allow-origin"] == "https://app.example"
        assert preflight.headers["access-control-allow-headers"] == "authorization"
        assert await web.status("OPTIONS", origin="https://evil.example", **asking) == 403


async def test_a_running_front_follows_the_tokens(bench, front, token):
    async with front() as web:
        second = web.other(token("second"))
        listening = await second.ask("subscriptions/listen", notifications={})
        standing = await (await second.session()).fetch("GET")
        assert listening.status == standing.status == 200
        bench.manage("token", "remove", "second")
        assert [(await each.ask()).status for each in (second, web)] == [401, 200]
        assert await listening.is_cut()
        await standing.is_cut()
        with web.kernel.watch() as events:
            (bench.state / "tokens.json").write_text("{")
            assert (await web.ask()).status == 503
            assert "damaged" in events.receive_nowait().message


async def test_a_session_serves_only_the_token_that_began_it(front, token):
    async with front() as web:
        owner = await web.session()
        thief = {"authorization": f"Bearer {token('second')}"}
        assert (await owner.ask("ping", headers=thief)).status == 404
        assert await owner.status("DELETE", **thief) == 404
        assert (await (await owner.ask("ping")).message())["result"] == {}
        assert await owner.status("DELETE") == 200
        assert (await owner.ask("ping")).status == 404


async def test_run_and_workspace_belong_to_the_token(bench, front, token):
    async with front() as web:
        callers, dispatch = [], web.kernel.dispatch
        web.kernel.dispatch = lambda call: callers.append(call.caller) or dispatch(call)
        second = web.other(token("second", "--workspace", bench.home))
        for client in web, web, second, await second.session():
            assert await (await client.call("text = 7")).text() == "7"
    assert callers[0] == callers[1]
    assert len({each.run for each in callers}) == 3
    assert [(each.client, each.workspace) for each in callers[1:]] == [
        ("http:first", None),
        *[("http:second", str(bench.home))] * 2,
    ]


async def test_strangers_cannot_take_all_the_connections(front, monkeypatch):
    monkeypatch.setattr("supervisor.gateway.http.listener.MAX_CONNECTIONS", 3)
    async with front() as web:
        listening = await web.ask("subscriptions/listen", notifications={})
        strangers = [await web.dial() for _ in range(5)]
        assert (await web.ask()).status == 200
        assert await strangers[0].receive_some() == b""
        await listening.message()
        with trio.move_on_after(0.05) as still_open:
            await listening.body()
        assert still_open.cancelled_caught


@pytest.mark.parametrize("address", ["80", ":80", "127.0.0.1:80"])
def test_an_address_is_loopback_unless_it_names_a_host(address):
    assert HttpOptions(address).endpoint() == ("127.0.0.1", 80)
    assert HttpOptions("[::1]:80").endpoint() == ("[::1]", 80)


async def test_what_keeps_it_from_listening_is_explained(bench):
    kernel = assemble(for_many_clients(KernelOptions()))
    for options in (
        *map(HttpOptions, ["", "localhost", "70000", "::1:80", "http://localhost:80"]),
        HttpOptions("0", origins=("*",)),
        HttpOptions("0", hosts=("https://mcp.example",)),
    ):
        with pytest.raises(ValueError, match=r"--\S+ takes"):
            await serve_http(kernel, None, options)
    with socket.create_server(("127.0.0.1", 0)) as taken, kernel.watch() as events:
        with pytest.raises(OSError, match="already in use"):
            await serve_http(kernel, None, HttpOptions(str(taken.getsockname()[1])))
        assert "plugsup token create" in events.receive_nowait().message
