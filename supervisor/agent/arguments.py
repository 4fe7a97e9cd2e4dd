"""Decode the arguments that a model wrote, and check them against the tool's schema.

Both are untrusted, and either can make the check take very long. A check runs in this process
only if it is sure to be cheap: without the _COSTLY keywords, its work is at most the product of
the two sizes. Any other check goes to a worker process, since a regex can't be interrupted.
"""

import os
import re
import subprocess
import sys
from contextlib import suppress
from typing import Any

import msgspec
import trio

from supervisor.agent import schemas
from supervisor.text import NestingMeter, count_values, has_more_values, printable

MAX_DEPTH = 64
MAX_VALUES = 100_000
CPU_SECONDS = 1.0
WORKER_TIMEOUT = 30
_COSTLY = re.compile(rb'"(\$ref|\$\w+Ref|pattern\w*|uniqueItems|unevaluated\w+)":')
_CHEAP_VALUES, _CHEAP_BYTES = 5_000, 20_000_000
_BROKEN_PIPE = OSError, trio.BrokenResourceError
_INHERITED_VARIABLES = {"LD_LIBRARY_PATH", "PYTHONHOME"}


def decode_arguments(text: str) -> dict[str, Any] | str:
    """The arguments as an object, or a string that says why they can't be decoded."""
    raw = text.encode().strip() or b"{}"
    if NestingMeter().feed(raw) > MAX_DEPTH or has_more_values(raw, MAX_VALUES):
        return f"its arguments nest deeper than {MAX_DEPTH}, or have over {MAX_VALUES} values"
    try:
        return msgspec.json.decode(raw, type=dict[str, Any])
    except ValueError as error:
        return f"its arguments are not a JSON object ({printable(str(error), 200)})"


class SchemaChecker:
    """Checks arguments against schemas. It starts its worker process when it first needs one."""

    def __init__(self) -> None:
        self._worker: trio.Process | None = None
        self._lock = trio.Lock()

    async def check(self, schema: object, arguments: dict[str, Any]) -> str:
        """Why the arguments are refused, or "" if they fit the schema."""
        if not isinstance(schema, dict) or schema == {"type": "object"}:
            return ""
        raw_schema, raw_arguments = msgspec.json.encode(schema), msgspec.json.encode(arguments)
        is_small = len(raw_schema) * len(raw_arguments) <= _CHEAP_BYTES
        has_few_values = count_values(raw_schema) * count_values(raw_arguments) <= _CHEAP_VALUES
        if is_small and has_few_values and not _COSTLY.search(raw_schema):
            error: str | None = schemas.first_error(schema, arguments)
        else:
            error = await self._ask_worker(b"[%s,%s]\n" % (raw_schema, raw_arguments))
        if error is None:
            return "its arguments could not be checked against its schema in time"
        return f"its arguments do not fit its schema, at {printable(error)}" if error else ""

    async def aclose(self) -> None:
        worker, self._worker = self._worker, None
        if worker and worker.stdio:
            worker.kill()
            with trio.CancelScope(shield=True):
                await worker.stdio.aclose()
                await worker.wait()

    async def _ask_worker(self, line: bytes) -> str | None:
        """The worker's answer to one line, or None if it died or took too long."""
        async with self._lock:
            reply = b""
            try:
                with trio.move_on_after(WORKER_TIMEOUT), suppress(*_BROKEN_PIPE):
                    pipes = await self._worker_pipes()
                    await pipes.send_all(line)
                    while not reply.endswith(b"\n") and (more := await pipes.receive_some()):
                        reply += more
            finally:
                if not reply.endswith(b"\n"):
                    await self.aclose()
            return str(msgspec.json.decode(reply, type=str)) if self._worker else None

    async def _worker_pipes(self) -> trio.abc.Stream:
        """The worker's stdin and stdout, after starting it if it is not running."""
        if self._worker and self._worker.poll() is not None:
            await self.aclose()
        self._worker = self._worker or await trio.lowlevel.open_process(
            [sys.executable, "-P", schemas.__file__, str(CPU_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={name: os.environ[name] for name in _INHERITED_VARIABLES & os.environ.keys()}
            | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,
        )
        assert self._worker.stdio
        return self._worker.stdio
