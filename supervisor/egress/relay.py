"""Copy bytes between two streams in both directions, buffering at most one read each way."""

from contextlib import suppress

import trio

READ_BYTES = 64 * 1024
HALF_CLOSED_SECONDS = 300
# TLS may have to write in order to read, which after `send_eof` raises ClosedResourceError.
BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)


async def relay(one: trio.abc.Stream, other: trio.abc.Stream) -> None:
    """Return when both directions have ended. The caller closes the streams."""
    half_closed = False

    def renew_deadline() -> None:
        """Let silence end a half-closed relay: a peer that has gone looks just the same."""
        if half_closed:
            nursery.cancel_scope.relative_deadline = HALF_CLOSED_SECONDS

    async def pump(source: trio.abc.Stream, sink: trio.abc.Stream) -> None:
        nonlocal half_closed
        with suppress(*BROKEN):
            while data := await source.receive_some(READ_BYTES):
                await sink.send_all(data)
                renew_deadline()
        half_closed = True
        renew_deadline()
        await send_eof(sink)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(pump, one, other)
        nursery.start_soon(pump, other, one)


async def send_eof(stream: trio.abc.Stream) -> None:
    """Close the sending half. trio's TLS has no half-close, but the connection under it does."""
    while isinstance(stream, trio.SSLStream):
        stream = stream.transport_stream
    if isinstance(stream, trio.abc.HalfCloseableStream):
        with suppress(trio.BrokenResourceError, trio.BusyResourceError):
            await stream.send_eof()
