"""The kernel's events and diagnostics, and the ways to wait for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

import trio
from attrs import frozen

from supervisor.bundle import Diagnostic
from supervisor.kernel.model.protocol import LIST_CHANGED
from supervisor.kernel.model.restart import State
from supervisor.text import printable

EventKind: TypeAlias = (
    State | Literal["exited", "output", "refused", "diagnostic", "notice", "tools_changed"]
)

BACKLOG = 1024
MAX_DIAGNOSTICS_PER_PLUGIN = 100
# The section of the plugin specification under which all trouble at run time is filed.
RUNTIME_SECTION = "7.2.2"
# The origin of a diagnostic whose cause lies in the user's config, grants or secrets.
CONFIG_ORIGIN = "config.toml"


@frozen
class Event:
    """Something that happened in the kernel, as `Kernel.watch` reports it.

    `kind` is a child's new state, or another EventKind. `name` is the server's. `message` is one
    printable line.
    """

    kind: EventKind
    plugin: str = ""
    name: str = ""
    message: str = ""


class Notifier:
    """A repeatable event: each `notify` wakes the tasks that are in `wait` at that moment."""

    def __init__(self) -> None:
        self._waiting = trio.lowlevel.ParkingLot()

    def notify(self) -> None:
        self._waiting.unpark_all()

    async def wait(self) -> None:
        await self._waiting.park()


class ListChanges:
    """Counts the changes to the published lists, so that a front can tell its clients of them.

    `versions` has a count for "tools", "prompts" and "resources". `withdrawals` counts the changes
    that removed or altered a tool.
    """

    def __init__(self) -> None:
        self.versions = dict.fromkeys(LIST_CHANGED, 0)
        self.withdrawals = 0
        self.changed = Notifier()

    def note(self, kind: str, *, is_withdrawal: bool = False) -> None:
        self.versions[kind] += 1
        if is_withdrawal:
            self.withdrawals += 1
        self.changed.notify()


class Events:
    """Sends events to the watchers, and keeps each plugin's diagnostics.

    It never waits for a watcher: one that falls behind misses events, children's output first.
    """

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
        if diagnostic not in known and len(known) < MAX_DIAGNOSTICS_PER_PLUGIN:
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
    return f"{diagnostic.origin}: {diagnostic.message} [{diagnostic.rule}]"
