"""A running child's process tree: its pipes, its end, and how to bring that about."""

import fcntl
import os
import signal
import subprocess
from contextlib import ExitStack, suppress

import trio
from msgspec import Struct

from supervisor.egress import serve_egress
from supervisor.launch.linux.listeners import EgressListeners
from supervisor.quota.guard import LimitGuard
from supervisor.settings import Tier

# After SIGKILL only a process stuck inside Linux (on a dead mount, say) takes longer.
REAP_SECONDS = 5.0


class ExitStatus(Struct, frozen=True):
    """How a process ended: `status` as subprocess reports it, negative for a signal."""

    status: int
    # bubblewrap reports death by signal N as 128 + N, the same as an exit with that status.
    through_bubblewrap: bool = False
    # Set if it was killed for going past its quota.
    breach: str | None = None

    def __str__(self) -> str:
        if self.status < 0:
            return f"signal {_signal_name(-self.status)}"
        if self.through_bubblewrap and self.status - 128 in signal.valid_signals():
            return f"signal {_signal_name(self.status - 128)} (exit status {self.status})"
        return f"exit status {self.status}"


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return str(number)


class Process:
    """Owns the leader of a process group, and `resources`. Its owner must call `close`."""

    def __init__(
        self,
        leader: subprocess.Popen[bytes],
        tier: Tier,
        pipes: tuple[int, int, int],
        resources: ExitStack,
        guard: LimitGuard | None,
    ) -> None:
        self.tier = tier
        self.guard = guard
        self.doors: EgressListeners | None = None
        # The plugin's own process. Under bubblewrap that is not the leader.
        self.pid = leader.pid
        self.stdin, self.stdout, self.stderr = pipes
        self._leader = leader
        self.resources = resources
        self._pidfd = os.pidfd_open(leader.pid)
        resources.callback(os.close, self._pidfd)

    def tether(self) -> None:
        """Have Linux kill the group when we die, however that happens.

        Only we hold this pipe. Whichever end is closed first, the other raises its signal.
        """
        for end in os.pipe():
            self.resources.callback(os.close, end)
            fcntl.fcntl(end, fcntl.F_SETOWN, -self._leader.pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    async def attend(self) -> str:
        """Serve its connections and watch its quota. Return only once it is killed for a breach."""
        assert self.guard is not None
        async with trio.open_nursery() as nursery:
            if doors := self.doors:
                nursery.start_soon(serve_egress, doors.dialer, doors.proxy, doors.forwards)
            breach = await self.guard.watch()
            nursery.cancel_scope.cancel()
        return breach

    async def wait(self) -> None:
        """Wait for the leader's end. It stays unreaped, so that its group id is not reused."""
        await trio.lowlevel.wait_readable(self._pidfd)

    async def stop(self, grace: float) -> None:
        """Close stdin and wait, then send SIGTERM and wait. `kill` finishes the job."""
        # Replaced rather than closed, so that the descriptor's number stays ours.
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), self.stdin, inheritable=False)
        with trio.move_on_after(grace):
            await self.wait()
            return
        await trio.to_thread.run_sync(self._terminate)
        with trio.move_on_after(grace):
            await self.wait()

    async def kill(self) -> ExitStatus:
        """Kill whatever is left of the tree, and say how the leader ended."""
        if self._leader.returncode is None:
            # Every namespace-tier process dies with its init, which is in this group.
            self._signal_group(signal.SIGKILL)
            with trio.move_on_after(REAP_SECONDS, shield=True):
                await self.wait()
        status = self._leader.poll()
        status = -signal.SIGKILL if status is None else status
        return ExitStatus(
            status, self.tier == "namespace", self.guard.cause() if self.guard else None
        )

    async def close(self) -> None:
        await self.kill()
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self.resources.close)

    def _terminate(self) -> None:
        if self.tier != "namespace":
            self._signal_group(signal.SIGTERM)
            return
        # bubblewrap would end the sandbox at once, so signal what is inside it.
        import psutil

        with suppress(psutil.Error):
            for member in psutil.Process(self._leader.pid).children(recursive=True):
                with suppress(psutil.Error):
                    member.terminate()

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._leader.pid, number)
