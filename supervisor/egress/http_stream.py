"""Read and write HTTP/1.1 on a stream, with h11, where the peer may be hostile."""

import re

import h11
import trio

from supervisor.egress.relay import READ_BYTES
from supervisor.egress.upstream import UpstreamError, UpstreamProxy

MAX_HEAD_BYTES = 32 * 1024
MAX_HEAD_LINES = 256

# h11 takes time quadratic in a run of blanks to reject a line: seconds, for one that fits in a
# head. So it is fed in pieces that end at such a run, and a line that holds one is never finished.
_BLANKS = re.compile(rb"[ \t]{128,}")
_PIECE_BYTES = 2048


class HttpStream:
    """A stream of h11's events.

    Streams that share a `parse_lock` parse one at a time, so that the event loop runs between them.
    """

    def __init__(
        self, role: type[h11.CLIENT | h11.SERVER], stream: trio.abc.Stream, parse_lock: trio.Lock
    ) -> None:
        self.stream = stream
        self.state = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._parse_lock = parse_lock
        self._unfed = b""
        self._expects_lines = True

    async def pass_unread_to(self, sink: trio.abc.Stream) -> None:
        """Send on the bytes that arrived after the last event."""
        if unread := self.state.trailing_data[0] + self._unfed:
            await sink.send_all(unread)

    async def send(self, event: h11.Event) -> None:
        if data := self.state.send(event):
            await self.stream.send_all(data)

    async def receive(self, read_bytes: int = READ_BYTES) -> object:
        """Return h11's next event. Raises h11.RemoteProtocolError."""
        while True:
            async with self._parse_lock:
                event = self.state.next_event()
            if isinstance(event, h11.Request | h11.Response):
                self._expects_lines = b"transfer-encoding" in dict(event.headers)
            if event is not h11.NEED_DATA:
                return event
            # h11 holds on to nothing but an unfinished head, chunk size or trailer.
            held, _ = self.state.trailing_data
            if held.count(b"\n") > MAX_HEAD_LINES or _BLANKS.search(held[-2 * _PIECE_BYTES :]):
                raise h11.RemoteProtocolError("too many lines or blanks", error_status_hint=431)
            data = self._unfed or bytes(await self.stream.receive_some(read_bytes))
            end = len(data)
            if self._expects_lines:
                blanks = _BLANKS.search(data, 0, _PIECE_BYTES)
                end = blanks.end() if blanks else _PIECE_BYTES
            self.state.receive_data(data[:end])
            self._unfed = data[end:]


async def open_tunnel(stream: trio.abc.Stream, authority: str, upstream: UpstreamProxy) -> None:
    """Ask the upstream proxy on `stream` for a tunnel to `authority`. Raises UpstreamError."""
    proxy = HttpStream(h11.CLIENT, stream, trio.Lock())
    headers = [(b"Host", authority.encode()), *upstream.login]
    try:
        await proxy.send(h11.Request(method="CONNECT", target=authority, headers=headers))
        await proxy.send(h11.EndOfMessage())
        # A byte at a time, so that the greeting of a server that speaks first stays in the stream.
        while isinstance(reply := await proxy.receive(1), h11.InformationalResponse):
            pass
    except (h11.RemoteProtocolError, trio.BrokenResourceError):
        reply = None
    if not isinstance(reply, h11.Response):
        raise UpstreamError("the upstream proxy gave no HTTP answer")
    if reply.status_code >= 300:
        raise upstream_refusal(reply)


def upstream_refusal(reply: h11.Response) -> UpstreamError:
    """An error with only the status: the proxy's own text may quote its address or our login."""
    return UpstreamError(f"the upstream proxy answered {reply.status_code}")
