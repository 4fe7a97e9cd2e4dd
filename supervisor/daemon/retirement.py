"""Decide when the daemon is to end by itself: when it is unused, or out of date.

That depends on who can start the next one. The bridges can, for a daemon that `connect --start`
started. systemd can, but only the plugsup that its unit names. And only the user can start their
own again. A daemon that can't be replaced just says that it is out of date.
"""

import os
import re
import sys
import time
from collections.abc import Callable, Sized
from typing import Literal, TypeAlias

import trio

from supervisor import version
from supervisor.text import printable

# How long a daemon stays with no agent connected.
UNUSED_SECONDS = 3600.0
CHECK_SECONDS = 1.0

Starter: TypeAlias = Literal["connect", "systemd", "user"]

REPLACED = "plugsup or its Python has been replaced"
_REMEDIES = {"systemd": "Run `plugsup service install` with it", "user": "Restart the daemon"}


class Retirement:
    """Watches for a reason to end the daemon that `starter` started on this `socket`.

    `warning` says that it is out of date, if it is.
    """

    def __init__(self, starter: Starter, socket: str) -> None:
        self.starter, self._socket = starter, socket
        self._socket_stamp = _stamp(socket)
        # An upgrade replaces these. After it, launches and late imports would mix old and new.
        self._program = {path: _stamp(path) for path in (sys.executable, version.__file__)}
        self._command = os.path.abspath(sys.argv[0])
        self._used_at = time.monotonic()
        self._given_reason: str | None = None
        self._woken = trio.Event()
        self.warning: str | None = None

    def give_way(self, reason: str) -> None:
        self._given_reason = reason
        self._woken.set()

    def note_agent(self, release: str | None) -> bool:
        """Note an agent, and return whether we give way to the release that it would start."""
        self._used_at = time.monotonic()
        if _numbers(release or "") <= _numbers(version.VERSION):
            return False
        self.give_way(f"plugsup {printable(release or '', 50)} is newer")
        return self.starter == "connect"

    async def wait(self, agents: Sized, log_notice: Callable[[str], None]) -> None:
        """Return once there is a reason to end. `agents` are those that are connected."""
        while True:
            with trio.move_on_after(CHECK_SECONDS):
                await self._woken.wait()
                self._woken = trio.Event()
            if agents:
                self._used_at = time.monotonic()
            # In a thread, because the files may lie on a network mount that hangs.
            reason = await trio.to_thread.run_sync(self._reason, agents, abandon_on_cancel=True)
            if reason is None:
                continue
            if self.starter == "connect" or (self.starter, reason) == ("systemd", REPLACED):
                self.warning = f"stopping once calls have finished: {reason}"
                log_notice(self.warning)
                return
            if (warning := f"{reason}. {_REMEDIES[self.starter]}") != self.warning:
                self.warning = warning
                log_notice(warning)

    def _reason(self, agents: Sized) -> str | None:
        is_replaced = any(_stamp(path) != stamp for path, stamp in self._program.items())
        # Installers write the command last. Until they have, no other daemon could start.
        if is_replaced and (os.path.exists(self._command) or not agents):
            return REPLACED
        if self._given_reason or self.starter != "connect":
            return self._given_reason
        if _stamp(self._socket) != self._socket_stamp:
            return "its socket has been removed or replaced"
        if time.monotonic() - self._used_at > UNUSED_SECONDS:
            return "no agent has been connected for an hour"
        return None


def _stamp(path: str) -> tuple[int, int] | None:
    """What tells the file at this path from one that replaces it."""
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_ino, info.st_mtime_ns


def _numbers(release: str) -> list[int]:
    """The leading numbers of a release, such as [1, 2] for 1.2rc1."""
    numbers = re.match(r"\d{1,9}(\.\d{1,9})*", release, re.ASCII)
    return list(map(int, numbers[0].split("."))) if numbers else []
