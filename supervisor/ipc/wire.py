"""Non-blocking reading and writing of pipes and sockets, by their file descriptors."""

import fcntl
import os
import select
import sys
import termios

import trio

from supervisor.ipc.backpressure import BufferBudget, Valve

CHUNK_BYTES = 64 * 1024


async def read_some(fd: int) -> bytes:
    """Read the next bytes of a non-blocking descriptor. The result is empty at its end."""
    while True:
        try:
            await trio.lowlevel.wait_readable(fd)
        except PermissionError:  # epoll refuses regular files, which are always ready.
            await trio.lowlevel.checkpoint()
        try:
            return os.read(fd, CHUNK_BYTES)
        except BlockingIOError:
            continue
        except OSError:
            return b""


class Wire:
    """The two descriptors that lead to a peer, and a queue of what is still to be written.

    Sending never waits: what the pipe won't take is queued for `pump` to write. `send_valve` is
    shut while more than `backlog_bytes` are queued. The caller closes the descriptors.
    """

    def __init__(
        self, read_fd: int, write_fd: int, backlog_bytes: int, budget: BufferBudget, valve: Valve
    ) -> None:
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        self.read_fd = read_fd
        self.budget = budget
        self.send_valve = valve
        self.bytes_accepted = 0
        self._is_broken = False
        self._write_fd = write_fd
        self._backlog_bytes = backlog_bytes
        self._bytes_written = 0
        self._queue = bytearray()
        self._needs_pump = trio.Event()

    def send(self, data: bytes) -> None:
        self.bytes_accepted += len(data)
        written = 0 if self._queue or self._is_broken else self._write(data)
        if written < len(data) and not self._is_broken:
            self._queue += memoryview(data)[written:]
            self.budget.charge(len(data) - written)
            if len(self._queue) > self._backlog_bytes:
                self.send_valve.shut()
            self._needs_pump.set()

    async def pump(self) -> None:
        """Write what is queued, until the other end stops reading for good."""
        while not self._is_broken:
            await self._needs_pump.wait()
            self._needs_pump = trio.Event()
            await self.flush()

    async def flush(self) -> None:
        """Write until the queue is empty."""
        while self._queue:
            await trio.lowlevel.wait_writable(self._write_fd)
            self._dequeue(self._write(self._queue))

    def consumed(self) -> int:
        """How many bytes the other end may have read. Exact once a pipe has no reader left."""
        poll = select.poll()
        poll.register(self._write_fd, select.POLLERR)
        if not any(events & select.POLLERR for _, events in poll.poll(0)):
            return self._bytes_written
        unread = fcntl.ioctl(self._write_fd, termios.FIONREAD, bytes(4))
        return self._bytes_written - int.from_bytes(unread, sys.byteorder)

    def abandon(self) -> None:
        """Drop what is queued, and write no more."""
        self._is_broken = True
        self._dequeue(len(self._queue))
        self._needs_pump.set()

    def _write(self, data: bytes | bytearray) -> int:
        try:
            written = os.write(self._write_fd, data)
        except BlockingIOError:
            return 0
        except OSError:
            self.abandon()
            return 0
        self._bytes_written += written
        return written

    def _dequeue(self, count: int) -> None:
        del self._queue[:count]
        self.budget.charge(-count)
        if self.send_valve.is_shut and len(self._queue) <= self._backlog_bytes:
            self.send_valve.open()
