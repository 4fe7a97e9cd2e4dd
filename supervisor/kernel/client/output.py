"""What a child writes besides messages: its stderr, and stray lines on its stdout."""

from collections.abc import Callable

import trio

from supervisor.ipc import EDGE_BYTES, read_some
from supervisor.kernel.model.crash import LastWords, last_words
from supervisor.kernel.secrets.masking import Mask

MAX_LINE_BYTES = 1000
# Enough for the stack trace that follows an error in Java or Go.
TAIL_BYTES = 32 * 1024
FLOOD_BYTES = 4096
LINES_A_SECOND = 100


class RateCounter:
    """A counter that starts again each second, for limiting floods."""

    def __init__(self) -> None:
        self._second = 0
        self._count = 0

    def count(self) -> int:
        """Note one more, and return how many that makes."""
        if (second := int(trio.current_time())) != self._second:
            self._second, self._count = second, 0
        self._count += 1
        return self._count


class ChildOutput:
    """Masks a process's log output, and passes it to `on_line` at a limited rate.

    The end of its output is kept for a crash report.
    """

    def __init__(self, on_line: Callable[[str], None], mask: Mask) -> None:
        self._mask = mask
        self._on_line = on_line
        self._tail = self._stdout_tail = self._unfinished_line = b""
        self._rate = RateCounter()

    async def drain(self, fd: int) -> None:
        """Read stderr to its end."""
        held_back = b""
        while chunk := await read_some(fd):
            # Masked before anything is cut, or a part of a secret would get by.
            masked, held_back = self._mask.stream(held_back + chunk)
            self._add_stderr(masked)
            if len(chunk) > FLOOD_BYTES:
                await trio.sleep(0.001)  # A flood waits for us, and does not keep us busy.
        masked, _ = self._mask.stream(held_back + b"\n")
        self._add_stderr(masked)

    def add_skipped_stdout(self, head: bytes) -> None:
        """Log the first EDGE_BYTES of a line on stdout that is no JSON-RPC message."""
        is_whole = len(head) < EDGE_BYTES  # Otherwise it may end in a part of a secret.
        masked, _ = self._mask.stream(head + b"\n" if is_whole else head)
        self.add_line(b"skipped on stdout: " + masked)
        self._stdout_tail = (self._stdout_tail + masked + b"\n")[-FLOOD_BYTES:]

    def last_words(self, *, with_stdout: bool) -> LastWords:
        """What it last said on stderr, or on stdout if it put its error there, as PHP does."""
        words = last_words(self._tail.decode(errors="replace"))
        if with_stdout and not words.has_error:
            stray = last_words(self._stdout_tail.decode(errors="replace"), "stdout")
            if stray.has_error or not words.lines:
                return stray
        return words

    def _add_stderr(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk[-TAIL_BYTES:])[-TAIL_BYTES:]
        finished, _, unfinished = (self._unfinished_line + chunk).rpartition(b"\n")
        self._unfinished_line = unfinished[:MAX_LINE_BYTES]
        for line in finished.split(b"\n", LINES_A_SECOND):
            if not self.add_line(line):
                break

    def add_line(self, line: bytes) -> bool:
        """Pass on a masked line. Return false if this second has had its share of lines."""
        if not (text := line[:MAX_LINE_BYTES].rstrip()):
            return True
        count = self._rate.count()
        if count <= LINES_A_SECOND:
            self._on_line(text.decode(errors="replace"))
        elif count == LINES_A_SECOND + 1:
            self._on_line(f"(over {LINES_A_SECOND} lines a second: the rest is not shown)")
        return count <= LINES_A_SECOND
