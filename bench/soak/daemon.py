"""The daemon under test, which the soak kills and starts again."""

import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from bench.soak.findings import TIMEOUT, BreachError
from bench.soak.plugins import Scratch

PROJECT = Path(__file__).parents[2]


class Messages:
    """Iterates over the JSON lines of a stream."""

    def __init__(self, stream: trio.abc.ReceiveStream) -> None:
        self._stream, self._lines, self._rest = stream, [], b""

    def __aiter__(self) -> "Messages":
        return self

    async def __anext__(self) -> dict:
        while not self._lines:
            chunk = b""
            with suppress(trio.BrokenResourceError):
                chunk = await self._stream.receive_some()
            if not chunk:
                raise StopAsyncIteration
            self._rest, *self._lines = reversed((self._rest + chunk).split(b"\n"))
        return json.loads(self._lines.pop())


class Daemon:
    """Starts the daemon and its clients, and talks to it over its socket."""

    def __init__(self, scratch: Scratch, sandbox: str, break_name: str | None) -> None:
        self.pid = 0
        # The processes that the soak started itself.
        self.started: set[int] = set()
        self.log = scratch.folder / "daemon.log"
        self._socket = str(scratch.folder / "daemon.sock")
        program = ["bench.soak.breaks", break_name] if break_name else ["supervisor"]
        options = ["--config", str(scratch.config), "--sandbox", sandbox]
        self._command = [sys.executable, "-m", *program, "daemon", *options]
        self._env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PLUGSUP_HOME": str(scratch.folder / "state"),
            "PLUGSUP_SOCKET": self._socket,
        }
        self._env.pop("NOTIFY_SOCKET", None)

    @asynccontextmanager
    async def process(self, command: list[str], **pipes: int) -> AsyncIterator[trio.Process]:
        """Start a process in the daemon's environment. It gets SIGKILL when the block ends."""
        with self.log.open("ab") as log:
            options = {"stdin": subprocess.DEVNULL, "stderr": log, "cwd": PROJECT, **pipes}
            # In a session of its own, as a service is: Linux shares out the CPU by session.
            options |= {"env": self._env, "start_new_session": True}
            process = await trio.lowlevel.open_process(command, **options)
        self.started.add(process.pid)
        try:
            yield process
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
                for pipe in filter(None, (process.stdin, process.stdout)):
                    await pipe.aclose()
            self.started.discard(process.pid)

    async def live(
        self, on_log_entry: Callable[[dict], None], task_status=trio.TASK_STATUS_IGNORED
    ):
        """Run one life until cancelled, and pass each entry of its log to `on_log_entry`."""
        async with self.process(self._command) as process:
            self.pid = process.pid
            while True:
                with suppress(OSError):
                    stream = await self._connect("logs", follow=True, last=10_000)
                    break
                if process.poll() is not None:
                    raise BreachError("daemon-failed", f"it did not start: {self.log_tail()}")
                await trio.sleep(0.05)
            task_status.started()
            async with stream:
                async for line in Messages(stream):
                    for entry in line["result"]["entries"] if "result" in line else [line]:
                        on_log_entry(entry)
            raise BreachError("daemon-failed", f"it ended by itself: {self.log_tail()}")

    async def command(self, command: str, **arguments: object) -> dict:
        answer = None
        with trio.move_on_after(TIMEOUT), suppress(OSError, trio.BrokenResourceError):
            async with await self._connect(command, **arguments) as stream:
                answer = await anext(Messages(stream), None)
        if not answer or "result" not in answer:
            raise BreachError("daemon-failed", f"its answer to {command}: {answer}")
        return answer["result"]

    def log_tail(self) -> str:
        return self.log.read_bytes()[-500:].decode(errors="replace")

    async def _connect(self, command: str, **arguments: object) -> trio.SocketStream:
        """Send a command on the socket. Running the CLI would cost as much as the faults."""
        stream = await trio.open_unix_socket(self._socket)
        hello = {"version": 1, "command": command, **arguments}
        await stream.send_all(json.dumps(hello).encode() + b"\n")
        return stream
