"""What happens in the kernel, for whoever watches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

import trio
from attrs import frozen

from supervisor.bundle import Diagnostic
from supervisor.kernel.model.restart import State
from supervisor.text import printable

EventKind: TypeAlias = (
    State | Literal["exited", "output", "refused", "diagnostic", "notice", "tools_changed"]
)

BACKLOG = 1024
DIAGNOSTICS_A_PLUGIN = 100


@frozen
class Event:
    """`kind` is a child's new state, or one of the others. `message` is one printable line."""

    kind: EventKind
    plugin: str = ""
    name: str = ""
    message: str = ""


class Notifier:
    """Wakes everyone who waits, each time it is rung."""

    def __init__(self) -> None:
        self._waiting = trio.lowlevel.ParkingLot()

    def notify(self) -> None:
        self._waiting.unpark_all()

    async def wait(self) -> None:
        await self._waiting.park()


class Events:
    """Never waits for a watcher: one that falls behind misses events, children's output first."""

    def __init__(self) -> None:
        self.diagnostics: dict[str, list[Diagnostic]] = {}
        self._watchers: set[trio.MemorySendChannel[Event]] = set()

    def emit(self, kind: EventKind, plugin: str = "", name: str = "", message: str = "") -> None:
        event = Event(kind, plugin, name, printable(message))
        room = BACKLOG // 2 if kind == "output" else BACKLOG
        for watcher in self._watchers:
            statistics = watcher.statistics()
            if statistics.open_receive_channels and statistics.current_buffer_used < room:
                watcher.send_nowait(event)

    def diagnose(self, plugin: str, name: str, diagnostic: Diagnostic) -> None:
        """Record a diagnostic, and announce it if it is new."""
        known = self.diagnostics.setdefault(plugin, [])
        if diagnostic not in known and len(known) < DIAGNOSTICS_A_PLUGIN:
            known.append(diagnostic)
            self.emit("diagnostic", plugin, name, format_diagnostic(diagnostic))

    @contextmanager
    def watch(self) -> Iterator[trio.MemoryReceiveChannel[Event]]:
        send, receive = trio.open_memory_channel[Event](BACKLOG)
        self._watchers.add(send)
        try:
            yield receive
        finally:
            self._watchers.discard(send)
            send.close()

    def close(self) -> None:
        while self._watchers:
            self._watchers.pop().close()


def format_diagnostic(diagnostic: Diagnostic) -> str:
    return f"{diagnostic.origin}: {diagnostic.message} [{diagnostic.section} {diagnostic.rule}]"
