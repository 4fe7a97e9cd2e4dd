"""The daemon under test, over all of its lives."""

import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from bench.soak.cast import Stage
from bench.soak.findings import PATIENCE, BreachError

PROJECT = Path(__file__).parents[2]


class Messages:
    """The JSON lines of a stream."""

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
    def __init__(self, stage: Stage, sandbox: str, broken: str | None) -> None:
        self.pid = 0
        # The processes that the soak started itself.
        self.started: set[int] = set()
        self.log = stage.folder / "daemon.log"
        self._socket = str(stage.folder / "daemon.sock")
        program = ["bench.soak.breaks", broken] if broken else ["supervisor"]
        options = ["--config", str(stage.config), "--sandbox", sandbox]
        self._command = [sys.executable, "-m", *program, "daemon", *options]
        self._env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PLUGSUP_HOME": str(stage.folder / "state"),
            "PLUGSUP_SOCKET": self._socket,
        }
        self._env.pop("NOTIFY_SOCKET", None)

    @asynccontextmanager
    async def process(self, command: list[str], **pipes: int) -> AsyncIterator[trio.Process]:
        """It gets SIGKILL at the end."""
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

    async def live(self, hear: Callable[[dict], None], task_status=trio.TASK_STATUS_IGNORED):
        """One life, which ends in SIGKILL when this is cancelled. `hear` gets all of its log."""
        async with self.process(self._command) as process:
            self.pid = process.pid
            while True:
                with suppress(OSError):
                    stream = await self._dial("logs", follow=True, last=10_000)
                    break
                if process.poll() is not None:
                    raise BreachError("daemon-failed", f"it did not start: {self.last_words()}")
                await trio.sleep(0.05)
            task_status.started()
            async with stream:
                async for line in Messages(stream):
                    for entry in line["result"]["entries"] if "result" in line else [line]:
                        hear(entry)
            raise BreachError("daemon-failed", f"it ended by itself: {self.last_words()}")

    async def command(self, command: str, **arguments: object) -> dict:
        answer = None
        with trio.move_on_after(PATIENCE), suppress(OSError, trio.BrokenResourceError):
            async with await self._dial(command, **arguments) as stream:
                answer = await anext(Messages(stream), None)
        if not answer or "result" not in answer:
            raise BreachError("daemon-failed", f"its answer to {command}: {answer}")
        return answer["result"]

    def last_words(self) -> str:
        return self.log.read_bytes()[-500:].decode(errors="replace")

    async def _dial(self, command: str, **arguments: object) -> trio.SocketStream:
        """As the commands do. Starting one each time would cost as much as the faults."""
        stream = await trio.open_unix_socket(self._socket)
        hello = {"version": 1, "command": command, **arguments}
        await stream.send_all(json.dumps(hello).encode() + b"\n")
        return stream
