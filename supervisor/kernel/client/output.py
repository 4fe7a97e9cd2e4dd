"""What a child writes besides messages: its stderr, and noise on its stdout."""

from collections.abc import Callable

import trio
from msgspec import Raw

from supervisor.ipc import EDGE_BYTES, read_some
from supervisor.kernel.model.rate import RateCounter
from supervisor.kernel.secrets.masking import Mask
from supervisor.text import printable

LINE_BYTES = 1000
KEPT_BYTES = 4096
LAST_LINES = 5
LINES_A_SECOND = 100


class ChildOutput:
    """Keeps the last few lines for a crash report, and passes a limited number on as they come."""

    def __init__(self, on_line: Callable[[str], None], mask: Mask) -> None:
        self._mask = mask
        self._on_line = on_line
        self._tail = self._unfinished = b""
        self._rate = RateCounter()

    async def drain(self, fd: int) -> None:
        held = b""
        while chunk := await read_some(fd):
            # Masked before anything is cut, or a part of a secret would get by.
            masked, held = self._mask.stream(held + chunk)
            self._take(masked)
            if len(chunk) > KEPT_BYTES:
                await trio.sleep(0.001)  # A flood waits for us, and does not keep us busy.
        self._take(held + b"\n")

    def add_noise(self, head: bytes) -> None:
        masked, held = self._mask.stream(head)
        self._add(b"skipped on stdout: " + masked + held * (len(head) < EDGE_BYTES))

    def add_log(self, masked: Raw | None) -> None:
        """A log message that no client wanted."""
        self._add(bytes(masked or b""))

    def _take(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk[-KEPT_BYTES:])[-KEPT_BYTES:]
        finished, _, unfinished = (self._unfinished + chunk).rpartition(b"\n")
        self._unfinished = unfinished[:LINE_BYTES]
        for line in finished.split(b"\n", LINES_A_SECOND):
            if not self._add(line):
                break

    def _add(self, line: bytes) -> bool:
        """Pass a line on, or return false if this second has had its share."""
        if not (text := line[:LINE_BYTES].rstrip()):
            return True
        count = self._rate.count()
        if count <= LINES_A_SECOND:
            self._on_line(text.decode(errors="replace"))
        elif count == LINES_A_SECOND + 1:
            self._on_line(f"(over {LINES_A_SECOND} lines a second: the rest is not shown)")
        return count <= LINES_A_SECOND

    def last_lines(self) -> list[str]:
        lines = filter(str.strip, self._tail.decode(errors="replace").split("\n"))
        return [printable(line.rstrip(), 300) for line in list(lines)[-LAST_LINES:]]
