"""Servers on loopback, and our proxy in front of them. Nothing else can be resolved or reached."""

import errno
import socket
from contextlib import suppress

import h11
import trio

from supervisor.egress import Allowlist
from supervisor.egress.dialer import Dialer
from supervisor.egress.serving import serve_egress

# Stands for a host on the internet. It is never dialled: `MockNetwork` routes it to a mock.
PUBLIC = "93.184.216.34"


def listening():
    return socket.create_server(("127.0.0.1", 0), backlog=256)


async def read_all(stream):
    return b"".join([data async for data in stream])


async def read_until(stream, end=b"\r\n\r\n"):
    data = b""
    while not data.endswith(end):
        byte = await stream.receive_some(1)
        if not byte:
            raise trio.BrokenResourceError(f"it ended after {data!r}")
        data += byte
    return data


async def echo(stream):
    """A server that greets, echoes, and says goodbye once the client has finished."""
    await stream.send_all(b"hello ")
    async for data in stream:
        await stream.send_all(data)
    await stream.send_all(b" bye")


class OriginServer:
    """An HTTP server that records each request, and echoes its body. It allows keep-alive."""

    def __init__(self):
        self.requests = []

    async def __call__(self, stream):
        state, body = h11.Connection(h11.SERVER), b""
        while not isinstance(event := state.next_event(), h11.ConnectionClosed):
            if event is h11.NEED_DATA:
                state.receive_data(await stream.receive_some())
            elif isinstance(event, h11.Request):
                self.requests.append((event.target.decode(), dict(event.headers)))
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (len(body) + 4)
                await stream.send_all(head + b"got " + body)
                state, rest, body = h11.Connection(h11.SERVER), state.trailing_data[0], b""
                if rest:
                    state.receive_data(rest)


class CannedServer:
    """A server that records a request's head, sends a fixed reply, and then runs `after`."""

    def __init__(self, reply, after=None):
        self.reply, self.after, self.heads = reply, after, []

    async def __call__(self, stream):
        self.heads.append(await read_until(stream))
        await stream.send_all(self.reply)
        if self.after:
            await self.after(stream)


def behind_tls(context, handler):
    async def secured(stream):
        await handler(trio.SSLStream(stream, context, server_side=True, https_compatible=True))

    return secured


class MockNetwork:
    """A made-up network of `names` and mock servers. It records look-ups, dials and denials."""

    def __init__(self, nursery):
        self.nursery, self.sockets = nursery, []
        self.names = {"api.test": [PUBLIC], "other.test": [PUBLIC]}
        self.own, self.routes = [], {}
        self.resolved, self.dialed, self.denials = [], [], []

    def serve(self, handler, port, address=PUBLIC):
        """Put a mock where the dialer will find it as `address` and `port`."""

        async def serve_connection(stream):
            with suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
                await handler(stream)

        listener = self.listen()
        self.routes[address, port] = listener.getsockname()
        listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
        self.nursery.start_soon(trio.serve_listeners, serve_connection, listeners)
        return handler

    def listen(self):
        self.sockets.append(listening())
        return self.sockets[-1]

    def dialer(self, *hosts, environ=None, **injected):
        injected = {"resolve": self._resolve, "open_tcp": self._open_tcp, **injected}
        return Dialer(
            Allowlist(hosts),
            environ or {},
            self.denials.append,
            own_addresses=lambda: self.own,
            **injected,
        )

    def proxy(self, *hosts, forwards=None, **options):
        listener = self.listen()
        dialer = self.dialer(*hosts, **options)
        self.nursery.start_soon(serve_egress, dialer, listener, forwards or {})
        return listener.getsockname()[1]

    async def open(self, port, data=b""):
        stream = await trio.open_tcp_stream("127.0.0.1", port)
        self.sockets.append(stream.socket)
        await stream.send_all(data)
        return stream

    async def ask(self, port, data):
        return await read_all(await self.open(port, data))

    def _resolve(self, name):
        self.resolved.append(name)
        if name not in self.names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return self.names[name]

    async def _open_tcp(self, address, port):
        self.dialed.append((address, port))
        if (address, port) not in self.routes:
            raise OSError(errno.ECONNREFUSED, f"nothing at {address}")
        stream = await trio.open_tcp_stream(*self.routes[address, port])
        self.sockets.append(stream.socket)
        return stream
