"""remote.md, with a mock on the loopback."""

import json

import trio

from tests.edges.edge import MIB, edge, nested, padded
from tests.remote.conftest import Mock, linked


async def call(answer):
    """The call's text, and the notifications that came."""
    async with trio.open_nursery() as nursery:
        server = await Mock(nursery, "legacy", None).start()
        server.on["tools/call"] = answer
        async with linked(server, cap=32 * MIB) as near:
            await near.open("legacy")
            text = await near.call()
            assert "tools" in await near.ask("tools/list")
        await server.stop()
    return text, near.heard("message")


async def aside(line):
    async def answer(exchange):
        await exchange.open()
        await exchange.event(line)
        await exchange.event(exchange.text("done"))

    text, heard = await call(answer)
    assert text == "done"
    return None if heard else "skipped"


def note(data):
    params = {"level": "info", "data": data}
    return {"jsonrpc": "2.0", "method": "notifications/message", "params": params}


@edge(32 * MIB, "limits.message_bytes")
async def test_body_bytes(bench, size):
    return (await call(lambda e: e.respond(200, padded(size, e.text))))[0].strip("x")


@edge(32 * MIB, "limits.message_bytes")
async def test_event_bytes(bench, size):
    async def answer(exchange):
        await exchange.open()
        await exchange.event(padded(size, exchange.text))

    return (await call(answer))[0].strip("x")


@edge(MIB, "skipped")
async def test_notification_bytes(bench, size):
    # It is measured as it is passed on: without blanks, and with a line end.
    return await aside(padded(size - 1, lambda x: json.dumps(note(x), separators=",:")))


@edge(64, "skipped")
async def test_notification_nesting(bench, size):
    return await aside(json.dumps(note(nested(size - 2))).encode())
