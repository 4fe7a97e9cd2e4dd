"""A model's arguments against a plugin's schema. Neither is trusted to be cheap to check."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from typing import Any

import msgspec
import trio

from supervisor.agent import schemas
from supervisor.text import NestingMeter, has_more_values, printable

MAX_DEPTH = 64
MAX_VALUES = 100_000
CPU_SECONDS = 1.0
WORKER_TIMEOUT = 30
# Without these keywords, the work is at most the product of the two sizes.
_COSTLY = re.compile(rb'"(\$ref|\$\w+Ref|pattern\w*|uniqueItems|unevaluated\w+)":')
_CHEAP_VALUES, _CHEAP_BYTES = 5_000, 20_000_000
_NEEDED = {"LD_LIBRARY_PATH", "PYTHONHOME"}


def decode(text: str) -> dict[str, Any] | str:
    """The arguments, or why there are none."""
    raw = text.encode().strip() or b"{}"
    if NestingMeter().feed(raw) > MAX_DEPTH or has_more_values(raw, MAX_VALUES):
        return f"its arguments nest deeper than {MAX_DEPTH}, or have over {MAX_VALUES} values"
    try:
        return msgspec.json.decode(raw, type=dict[str, Any])
    except ValueError as fault:
        return f"its arguments are not a JSON object ({printable(str(fault), 200)})"


class SchemaChecker:
    """What may take long goes to a process of its own, since a regex can't be interrupted."""

    def __init__(self) -> None:
        self._worker: trio.Process | None = None
        self._using = trio.Lock()

    async def objection(self, schema: object, arguments: dict[str, Any]) -> str:
        """Why the call is refused, or nothing."""
        if not isinstance(schema, dict) or schema == {"type": "object"}:
            return ""
        rules, given = msgspec.json.encode(schema), msgspec.json.encode(arguments)
        is_small = len(rules) * len(given) <= _CHEAP_BYTES
        has_few_values = _values(rules) * _values(given) <= _CHEAP_VALUES
        if is_small and has_few_values and not _COSTLY.search(rules):
            found: str | None = schemas.first_error(schema, arguments)
        else:
            found = await self._ask(b"[%s,%s]\n" % (rules, given))
        if found is None:
            return "its arguments could not be checked against its schema in time"
        return found and f"its arguments do not fit its schema, at {printable(found)}"

    async def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker and worker.stdio:
            worker.kill()
            with trio.CancelScope(shield=True):
                await worker.stdio.aclose()
                await worker.wait()

    async def _ask(self, line: bytes) -> str | None:
        async with self._using:
            reply = b""
            try:
                with (
                    trio.move_on_after(WORKER_TIMEOUT),
                    suppress(OSError, trio.BrokenResourceError),
                ):
                    pipes = await self._pipes()
                    await pipes.send_all(line)
                    while not reply.endswith(b"\n") and (more := await pipes.receive_some()):
                        reply += more
            finally:
                if not reply.endswith(b"\n"):
                    await self.close()
            return str(msgspec.json.decode(reply, type=str)) if self._worker else None

    async def _pipes(self) -> trio.abc.Stream:
        if self._worker and self._worker.poll() is not None:
            await self.close()
        self._worker = self._worker or await trio.lowlevel.open_process(
            [sys.executable, "-P", schemas.__file__, str(CPU_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={name: os.environ[name] for name in _NEEDED & os.environ.keys()}
            | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,
        )
        assert self._worker.stdio
        return self._worker.stdio


def _values(text: bytes) -> int:
    return sum(map(text.count, b",[{"))
