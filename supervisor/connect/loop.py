"""Move lines between our stdio and the daemon's socket, and dial again when it goes."""

import functools
import os
import select
import socket
import time
from collections import deque
from contextlib import suppress

from supervisor.connect.address import DaemonError, dial, find_socket, read_answer
from supervisor.connect.lines import Line, LineSplitter
from supervisor.connect.session import ResumableSession

# Below the size at which malloc maps fresh pages for each read.
CHUNK = 64 * 1024
# A side is not read while this much waits for the other.
BACKLOG_BYTES, BACKLOG_LINES = 1024 * 1024, 256
# What keeping a line costs besides its bytes.
LINE_COST = 512
# For the first daemon, and for the last replies once the agent's input has ended.
FIRST_WAIT, LAST_WAIT = 3.0, 30.0
SHORTEST_PAUSE, LONGEST_PAUSE = 0.01, 1.0
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class DaemonConnection:
    """One connection. It is open for MCP from the daemon's welcome until a write is refused."""

    def __init__(self, connection: socket.socket, path: str) -> None:
        connection.setblocking(False)
        self.socket, self.fd, self.path = connection, connection.fileno(), path
        self.lines = LineSplitter()
        self.is_welcome = self.is_open = False
        self.unwritten: memoryview | None = None


class BridgeLoop:
    """Never blocks on a write: an agent may well finish a long request before it reads."""

    def __init__(self, path: str | None, workspace: str | None, wait: float) -> None:
        self._path, self._workspace, self._wait = path, workspace, wait
        self._relay = ResumableSession(self._tell)
        self._input = LineSplitter()
        self._output: deque[memoryview] = deque()
        self._link: DaemonConnection | None = None
        self._has_input = True
        self._has_connected = False
        self._ended_at = 0.0
        self._began = self._lost_at = self._dial_at = time.monotonic()
        self._fault = DaemonError("the daemon does not answer. See its log")

    def run(self) -> None:
        """Until the agent's input has ended and its requests are answered."""
        relay, output = self._relay, self._output
        while True:
            link = self._link
            if link and link.is_open and self._has_input:
                self._run_while_calm(link)
            link = self._link
            pause = None if link and link.is_open and not relay.barrier else self._recover()
            link = self._link
            if not (self._has_input or output or self._has_business()):
                return
            readers, writers = [], [1] if output else []
            if self._has_input and not (self._is_backed_up() or len(output) > BACKLOG_LINES):
                readers.append(0)
            if link and not output:
                readers.append(link.fd)
            if link and link.is_open and (link.unwritten or (relay.queue and not relay.barrier)):
                writers.append(link.fd)
            readable, writable, _ = select.select(readers, writers, (), pause)
            if 1 in writable:
                self._flush()
            if link and link.fd in readable:
                self._read_daemon(link)
            if 0 in readable:
                self._read_agent()
            if self._link and self._link.is_open:
                self._write_daemon(self._link)

    def _run_while_calm(self, link: DaemonConnection) -> None:
        """The loop of `run` for as long as nothing waits to be written, which is nearly always."""
        relay, both = self._relay, (0, link.fd)
        while link.is_open and not (self._output or link.unwritten or relay.queue or relay.barrier):
            readable = select.select(both, (), ())[0]
            if link.fd in readable:
                self._read_daemon(link)
            if 0 in readable:
                self._read_agent()
                if link.is_open:
                    self._write_daemon(link)

    def _has_business(self) -> bool:
        self._ended_at = self._ended_at or time.monotonic()
        is_served = self._link is not None and self._link.is_welcome
        is_patient = time.monotonic() - self._ended_at < LAST_WAIT
        return (is_served and is_patient) or self._relay.is_awaited or not self._has_connected

    def _is_backed_up(self) -> bool:
        queue = self._relay.queue
        return bool(queue) and sum(len(each.line) + LINE_COST for each in queue) > BACKLOG_BYTES

    def _recover(self) -> float:
        """Do what is due while no daemon takes our lines. Returns when to look again."""
        now = time.monotonic()
        if not self._has_connected:
            # A socket that accepts has a daemon on its way, which is worth the longer wait.
            if now - self._began > (self._wait if self._link else min(self._wait, FIRST_WAIT)):
                raise self._fault
        else:
            self._relay.expire(now - self._wait)
        pause = min(max((now - self._lost_at) / 10, SHORTEST_PAUSE), LONGEST_PAUSE)
        if not self._link and now >= self._dial_at:
            self._dial_at = now + pause
            path = find_socket(self._path)
            try:
                self._link = DaemonConnection(
                    dial(path, "connect", workspace=self._workspace), path
                )
            except DaemonError as fault:
                self._fault = fault
        return pause

    def _read_agent(self) -> None:
        try:
            chunk = os.read(0, CHUNK)
        except BlockingIOError:
            return
        self._has_input = bool(chunk)
        if len(chunk) == CHUNK:
            _give_back_large_blocks()
        for line in self._input.feed(chunk or b"\n"):
            self._relay.from_agent(line)

    def _read_daemon(self, link: DaemonConnection) -> None:
        try:
            chunk = link.socket.recv(CHUNK)
        except OSError:
            chunk = b""
        if len(chunk) == CHUNK:
            _give_back_large_blocks()
        for line in link.lines.feed(chunk):
            if link.is_welcome:
                self._relay.from_daemon(line)
            elif not self._enter(link, line):
                chunk = b""
                break
        if not chunk:  # Half a line goes with its link.
            link.socket.close()
            self._link, link.is_open = None, False
            if link.is_welcome:
                self._lost_at = time.monotonic()
                self._relay.lose_daemon()

    def _enter(self, link: DaemonConnection, welcome: Line) -> bool:
        try:
            self._input.limit = read_answer(welcome).get("message_bytes", self._input.limit)
        except DaemonError:
            if not self._has_connected:
                raise
            return False
        # From now on no other will do: the system service must not stand in for the user's.
        self._path = link.path
        link.is_welcome = link.is_open = self._has_connected = True
        return True

    def _write_daemon(self, link: DaemonConnection) -> None:
        relay = self._relay
        try:
            while link.unwritten or (relay.queue and not relay.barrier):
                data = link.unwritten or relay.queue[0].line
                taken = link.socket.send(data)
                if not link.unwritten:
                    relay.sending()
                link.unwritten = memoryview(data)[taken:] if taken < len(data) else None
            if not (self._has_input or relay.queue):
                link.is_open = False
                link.socket.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:  # It is stopping. Its last replies are still to be read.
            link.is_open = False

    def _tell(self, line: Line) -> None:
        self._output.append(memoryview(line))
        if len(self._output) == 1:
            self._flush()

    def _flush(self) -> None:
        output = self._output
        try:
            while output:
                if (taken := os.write(1, output[0])) < len(output[0]):
                    output[0] = output[0][taken:]
                    return
                output.popleft()
        except BlockingIOError:
            pass


@functools.cache
def _give_back_large_blocks() -> None:
    """glibc raises its thresholds to the largest block freed, and would keep a long line's room."""
    with suppress(ImportError, AttributeError):
        import ctypes

        for threshold in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(threshold, 2 * 1024 * 1024)
