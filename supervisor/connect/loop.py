"""The bridge's event loop: it moves lines between stdio and the daemon, and reconnects."""

import functools
import os
import select
import socket
import sys
import time
from collections import deque
from contextlib import suppress

from supervisor.connect.address import (
    STOPPING,
    DaemonError,
    NoDaemonError,
    dial,
    find_socket,
    inode_of,
    read_answer,
)
from supervisor.connect.lines import Line, LineSplitter
from supervisor.connect.session import ResumableSession
from supervisor.connect.starter import DaemonStarter

STDIN, STDOUT = 0, 1
# Below the size at which malloc maps fresh pages for each read.
CHUNK_BYTES = 64 * 1024
# A side is not read while this much waits for the other.
BACKLOG_BYTES, BACKLOG_LINES = 1024 * 1024, 256
# What keeping a line costs besides its bytes.
LINE_COST = 512
# Seconds to wait for the first daemon, and for the last replies once the agent's input has ended.
FIRST_WAIT, LAST_WAIT = 3.0, 30.0
SHORTEST_PAUSE, LONGEST_PAUSE = 0.01, 1.0
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class DaemonConnection:
    """One connection to a daemon.

    It `is_accepted` once the daemon has answered our first line. It `is_open` for MCP messages from
    then until a write is refused. `unwritten` is the rest of a line that is partly sent.
    """

    def __init__(self, path: str, workspace: str | None, release: str | None) -> None:
        inode = inode_of(workspace) if release else None
        self.socket = dial(path, "connect", workspace=workspace, inode=inode, release=release)
        self.socket.setblocking(False)
        self.fd, self.path = self.socket.fileno(), path
        self.lines = LineSplitter()
        self.is_accepted = self.is_open = False
        self.unwritten: memoryview | None = None


class BridgeLoop:
    """A `select` loop over stdin, stdout and the daemon's socket.

    It never blocks on a write: an agent may well finish writing a long request before it reads.
    A request waits `wait` seconds for a daemon, which `starter` starts if there is none.
    """

    def __init__(
        self, path: str | None, workspace: str | None, wait: float, starter: DaemonStarter | None
    ) -> None:
        self._path, self._workspace, self._wait, self._starter = path, workspace, wait, starter
        self._session = ResumableSession(self._write_agent)
        self._input = LineSplitter()
        self._output: deque[memoryview] = deque()
        self._daemon: DaemonConnection | None = None
        self._has_input = True
        self._has_connected = False
        self._expects_daemon = starter is not None
        self._input_ended_at = 0.0
        self._started_at = self._lost_at = self._dial_at = time.monotonic()
        self._last_error = DaemonError("the daemon does not answer. See `plugsup logs`")

    def run(self) -> None:
        """Run until the agent's input has ended and its requests are answered."""
        session, output = self._session, self._output
        while True:
            if self._daemon and self._daemon.is_open and self._has_input:
                self._run_fast(self._daemon)
            can_send = self._daemon and self._daemon.is_open and not session.barrier
            pause = None if can_send else self._recover()
            daemon = self._daemon
            if not (self._has_input or output or self._must_go_on()):
                return
            readers, writers = [], [STDOUT] if output else []
            if self._has_input and not (self._is_backed_up() or len(output) > BACKLOG_LINES):
                readers.append(STDIN)
            if daemon and not output:
                readers.append(daemon.fd)
            if daemon and daemon.is_open and self._has_data_for(daemon):
                writers.append(daemon.fd)
            readable, writable, _ = select.select(readers, writers, (), pause)
            if STDOUT in writable:
                self._flush()
            if daemon and daemon.fd in readable:
                self._read_daemon(daemon)
            if STDIN in readable:
                self._read_agent()
            if self._daemon and self._daemon.is_open:
                self._write_daemon(self._daemon)

    def _run_fast(self, daemon: DaemonConnection) -> None:
        """A quicker form of `run`'s loop, for as long as nothing waits to be written."""
        session, out, both = self._session, self._output, (STDIN, daemon.fd)
        while daemon.is_open and not (out or daemon.unwritten or session.queue or session.barrier):
            readable, _, _ = select.select(both, (), ())
            if daemon.fd in readable:
                self._read_daemon(daemon)
            if STDIN in readable:
                self._read_agent()
                if daemon.is_open:
                    self._write_daemon(daemon)

    def _has_data_for(self, daemon: DaemonConnection) -> bool:
        return bool(daemon.unwritten or (self._session.queue and not self._session.barrier))

    def _must_go_on(self) -> bool:
        """Whether there is still something to wait for, now that the agent's input has ended."""
        self._input_ended_at = self._input_ended_at or time.monotonic()
        is_served = self._daemon is not None and self._daemon.is_accepted
        is_in_time = time.monotonic() - self._input_ended_at < LAST_WAIT
        return (is_served and is_in_time) or self._session.is_awaited or not self._has_connected

    def _is_backed_up(self) -> bool:
        queue = self._session.queue
        return bool(queue) and sum(len(m.line) + LINE_COST for m in queue) > BACKLOG_BYTES

    def _recover(self) -> float:
        """While no daemon takes our lines, time out and dial. Return the seconds to wait then."""
        now = time.monotonic()
        # A socket that accepts has a daemon on its way, which is worth the longer wait.
        is_coming = self._daemon or self._expects_daemon
        first_wait = self._wait if is_coming else min(self._wait, FIRST_WAIT)
        if self._has_connected:
            self._session.expire(before=now - self._wait)
        elif now - self._started_at > first_wait:
            raise self._last_error
        pause = min(max((now - self._lost_at) / 10, SHORTEST_PAUSE), LONGEST_PAUSE)
        if not self._daemon and now >= self._dial_at:
            self._dial_at = now + pause
            self._dial()
        return pause

    def _dial(self) -> None:
        release = self._starter.release if self._starter else None
        try:
            self._daemon = DaemonConnection(find_socket(self._path), self._workspace, release)
        except DaemonError as error:
            if self._starter and isinstance(error, NoDaemonError):
                self._start_daemon(self._starter)
            else:
                self._last_error, self._expects_daemon = error, False

    def _start_daemon(self, starter: DaemonStarter) -> None:
        self._expects_daemon = True
        is_awaited = self._session.is_awaited or not self._has_connected
        try:
            if is_awaited or self._has_input:
                starter.start(is_awaited)
        except DaemonError as error:
            if not self._has_connected:
                raise
            self._session.expire(time.monotonic(), f"This call was not made, since {error}")

    def _read_agent(self) -> None:
        try:
            chunk = os.read(STDIN, CHUNK_BYTES)
        except BlockingIOError:
            return
        self._has_input = bool(chunk)
        if len(chunk) == CHUNK_BYTES:
            _give_back_large_blocks()
        for line in self._input.feed(chunk or b"\n"):
            self._session.from_agent(line)

    def _read_daemon(self, daemon: DaemonConnection) -> None:
        try:
            chunk = daemon.socket.recv(CHUNK_BYTES)
        except OSError:
            chunk = b""
        if len(chunk) == CHUNK_BYTES:
            _give_back_large_blocks()
        for line in daemon.lines.feed(chunk):
            if daemon.is_accepted:
                self._session.from_daemon(line)
            elif not self._on_first_line(daemon, line):
                chunk = b""
                break
        if not chunk:  # Half a line is dropped with the connection.
            daemon.socket.close()
            self._daemon, daemon.is_open = None, False
            if daemon.is_accepted:
                self._lost_at = time.monotonic()
                self._session.lose_daemon()
                if self._starter:
                    self._starter.note_lost()

    def _on_first_line(self, daemon: DaemonConnection, answer: Line) -> bool:
        """Handle the daemon's first line, and return whether it accepts us."""
        try:
            terms = read_answer(answer)
        except DaemonError as refusal:
            can_start_next = self._starter and str(refusal) == STOPPING
            if not (self._has_connected or can_start_next):
                raise
            return False
        self._input.limit = terms.get("message_bytes", self._input.limit)
        if warning := terms.get("warning"):
            print(f"plugsup: {warning}", file=sys.stderr)
        if self._starter:
            self._starter.note_accepted(gives_way=terms.get("gives_way", False))
        # From now on only this socket will do: the system service must not stand in for it.
        self._path = daemon.path
        daemon.is_accepted = daemon.is_open = self._has_connected = True
        return True

    def _write_daemon(self, daemon: DaemonConnection) -> None:
        session = self._session
        try:
            while self._has_data_for(daemon):
                data = daemon.unwritten or session.queue[0].line
                taken = daemon.socket.send(data)
                if not daemon.unwritten:
                    session.mark_sent()
                daemon.unwritten = memoryview(data)[taken:] if taken < len(data) else None
            if not (self._has_input or session.queue):
                daemon.is_open = False
                daemon.socket.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:  # The daemon is stopping. Its last replies are still to be read.
            daemon.is_open = False

    def _write_agent(self, line: Line) -> None:
        self._output.append(memoryview(line))
        if len(self._output) == 1:
            self._flush()

    def _flush(self) -> None:
        output = self._output
        try:
            while output:
                if (taken := os.write(STDOUT, output[0])) < len(output[0]):
                    output[0] = output[0][taken:]
                    return
                output.popleft()
        except BlockingIOError:
            pass


@functools.cache
def _give_back_large_blocks() -> None:
    """Fix glibc's thresholds, so that it returns a long line's memory to the system.

    Left alone, it raises them to the size of the largest block freed.
    """
    with suppress(ImportError, AttributeError):
        import ctypes

        for threshold in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(threshold, 2 * 1024 * 1024)
