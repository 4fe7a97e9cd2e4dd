"""One process of a child, from its handshake to the report of its end."""

from collections.abc import Awaitable, Callable

import trio
from msgspec import Struct

from supervisor.kernel.client.mcp_client import ChildConnection, McpClient
from supervisor.kernel.servers.starter import Running
from supervisor.launch import ExitStatus
from supervisor.settings import PluginSettings

# Time for a child that closed a pipe to exit, and for a dead one's last bytes to be read.
SETTLE = 0.5


class ExitReport(Struct, frozen=True):
    exit: ExitStatus
    # Why we ended it, if we did.
    verdict: str | None
    stderr: list[str]

    def __str__(self) -> str:
        return self.verdict or f"it ended with {self.exit}"

    @property
    def report(self) -> str:
        return "\n".join(
            [f"{self}.", *(["Last stderr lines:"] if self.stderr else []), *self.stderr]
        )


class Instance:
    def __init__(
        self,
        process: Running,
        settings: PluginSettings,
        line: ChildConnection,
        conversation: McpClient,
    ) -> None:
        self.process = process
        self.conversation = conversation
        self.is_over = False
        self._settings = settings
        self._intake, self._output, self._wire = line.intake, line.output, line.wire
        self._mask = line.secrets.mask
        self._working = trio.CancelScope()
        self._attending = trio.CancelScope()
        self._all_read = trio.Event()
        self._verdict: str | None = None

    def end(self, verdict: str | None) -> None:
        """Begin the end. Without a verdict, the process is expected to exit by itself."""
        if not self.is_over:
            self.is_over, self._verdict = True, verdict
            self._working.cancel()

    async def run(self, work: Callable[[], Awaitable[str]]) -> ExitReport:
        """Do `work` until it gives a verdict, or the process or a pipe ends. Leave no process."""
        async with trio.open_nursery() as readers:
            readers.start_soon(self._read_messages, readers)
            readers.start_soon(self._output.drain, self.process.stderr)
            readers.start_soon(self._attend)
            with self._working:
                async with trio.open_nursery() as workers:
                    workers.start_soon(self.conversation.peer.enforce_deadlines)
                    for task in (work, self._watch_for_hangs, self._wire.pump, self.process.wait):
                        workers.start_soon(self._until, task)
            exit = await self._stop()
            self._attending.cancel()
            await self._read_the_rest()
            readers.cancel_scope.relative_deadline = SETTLE
        return ExitReport(exit, exit.breach or self._verdict, self._output.last_lines())

    async def _until(self, task: Callable[[], Awaitable[str | None]]) -> None:
        self.end(await task())

    async def _attend(self) -> None:
        """This goes on while it is being stopped, or that would be a time without limits."""
        with self._attending:
            # It may quote a remote server, as when that redirects to another host.
            verdict = self._mask.host(self._mask.text(await self.process.attend()))
            self.end(verdict)
            self._verdict = self._verdict or verdict

    async def _read_messages(self, handlers: trio.Nursery) -> None:
        await self.conversation.peer.read(handlers)
        self._all_read.set()
        self.end(None)

    async def _read_the_rest(self) -> None:
        """Replies may still be in the pipe. Time spent behind a slow client does not count."""
        intake, times_shut = self._intake, -1
        while self._verdict is None and times_shut != intake.times_shut:
            await intake.wait()
            times_shut = intake.times_shut
            with trio.move_on_after(SETTLE):
                await self._all_read.wait()
                return

    async def _watch_for_hangs(self) -> str:
        conversation, seconds = self.conversation, self._settings.probe_timeout
        while True:
            await conversation.wait_for_silence()
            # While the intake is shut we are not reading, and its silence proves nothing.
            await self._intake.wait()
            times_shut = self._intake.times_shut
            if not await conversation.probe(seconds) and self._intake.times_shut == times_shut:
                return f"it hung: a call timed out, and then a probe got no reply in {seconds:g} s"

    async def _stop(self) -> ExitStatus:
        self._wire.abandon()
        if self._verdict is None:
            with trio.move_on_after(SETTLE) as settling:
                await self.process.wait()
            if settling.cancelled_caught:
                self._verdict = "it closed its stdin or stdout"
        if self._verdict is not None:
            await self.process.stop(self._settings.stop_timeout)
        return await self.process.kill()
