"""Stored runs: `flows/ID.json` in the state folder. Everything here blocks."""

import fcntl
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from supervisor.agent.flows.record import VERSION, FlowRun
from supervisor.agent.flows.values import FINISHED, FlowError
from supervisor.bundle.diagnostics import quote
from supervisor.durable import ensure_state_folder, sync_folder, write_atomically

KEPT_SECONDS = 30 * 24 * 3600

_ID = re.compile(r"[0-9a-f]{12}")


class _Stamp(msgspec.Struct):
    version: int


class FlowRunStore:
    def __init__(self, state: str) -> None:
        self._state = state
        self._folder = Path(state, "flows")

    @contextmanager
    def fresh(self) -> Iterator[str]:
        """The id for a new run, held."""
        ensure_state_folder(self._state, "flows")
        self._prune()
        with self._holding(id := secrets.token_hex(6)):
            yield id

    @contextmanager
    def held(self, id: str) -> Iterator[FlowRun]:
        self.load(id)  # So that a wrong id leaves no lock behind.
        with self._holding(id):
            yield self.load(id)

    def save(self, run: FlowRun) -> None:
        write_atomically(str(self._folder / f"{run.id}.json"), msgspec.json.encode(run))
        sync_folder(self._folder)  # Or a power cut could lose the record of a call that was made.

    def load(self, id: str) -> FlowRun:
        path = self._folder / f"{id}.json"
        if not (_ID.fullmatch(id) and path.exists()):
            raise FlowError(f"there is no run {quote(id)}. `plugsup flow list` shows the open ones")
        try:
            content = path.read_bytes()
            if (version := msgspec.json.decode(content, type=_Stamp).version) != VERSION:
                raise FlowError(f"{path} has version {version}. Use the plugsup that wrote it")
            run = msgspec.json.decode(content, type=FlowRun)
        except (ValueError, RecursionError) as fault:
            raise FlowError(f"{path} is damaged ({fault}). Start the flow anew") from None
        if run.id != id:
            raise FlowError(f"{path} is a copy of run {quote(run.id)}. Resume that one")
        return run

    def unfinished(self) -> Iterator[FlowRun]:
        for path in sorted(self._folder.glob("*.json")):
            with suppress(FlowError, OSError):
                if (run := self.load(path.stem)).status not in FINISHED:
                    yield run

    @contextmanager
    def _holding(self, id: str) -> Iterator[None]:
        # A lock on the run's own file would go with it, each time that it is replaced.
        with (self._folder / f"{id}.lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FlowError(f"run {id} is under way elsewhere. Wait until it pauses") from None
            yield

    def _prune(self) -> None:
        """Only finished runs, which hold nothing that the person has said."""
        for path in self._folder.glob("*.json"):
            with suppress(FlowError, OSError):
                is_old = path.stat().st_mtime < time.time() - KEPT_SECONDS
                if is_old and self.load(path.stem).status in FINISHED:
                    path.unlink()
                    path.with_suffix(".lock").unlink()
