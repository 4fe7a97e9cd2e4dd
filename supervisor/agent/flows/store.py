"""Keep flow runs on disk, as `flows/ID.json` in the state folder. All of this blocks."""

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
from supervisor.versioned import FormatError, read_versioned

RETENTION_SECONDS = 30 * 24 * 3600

_ID = re.compile(r"[0-9a-f]{12}")


class FlowRunStore:
    """The stored runs. A process locks a run, by `ID.lock`, while it advances the run."""

    def __init__(self, state: str) -> None:
        self._state = state
        self._folder = Path(state, "flows")

    @contextmanager
    def lock_new(self) -> Iterator[str]:
        """Choose the id of a new run, and lock it."""
        ensure_state_folder(self._state, "flows")
        self._prune()
        with self._lock(id := secrets.token_hex(6)):
            yield id

    @contextmanager
    def lock_and_load(self, id: str) -> Iterator[FlowRun]:
        self.load(id)  # So that a wrong id leaves no lock behind.
        with self._lock(id):
            yield self.load(id)

    def save(self, run: FlowRun) -> None:
        write_atomically(str(self._folder / f"{run.id}.json"), msgspec.json.encode(run))
        sync_folder(self._folder)  # Or a power cut could lose the record of a call that was made.

    def load(self, id: str) -> FlowRun:
        path = self._folder / f"{id}.json"
        if not (_ID.fullmatch(id) and path.exists()):
            raise FlowError(f"there is no run {quote(id)}. `plugsup flow list` shows the open ones")
        try:
            run = read_versioned(path, FlowRun, VERSION, remedy="Start the flow anew")
        except FormatError as error:
            raise FlowError(str(error)) from None
        if run.id != id:
            raise FlowError(f"{path} is a copy of run {quote(run.id)}. Resume that one")
        return run

    def unfinished(self) -> Iterator[FlowRun]:
        for path in sorted(self._folder.glob("*.json")):
            with suppress(FlowError, OSError):
                if (run := self.load(path.stem)).status not in FINISHED:
                    yield run

    @contextmanager
    def _lock(self, id: str) -> Iterator[None]:
        """Lock a run, by a separate file: each save replaces the JSON, and would drop its lock."""
        with (self._folder / f"{id}.lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FlowError(f"run {id} is under way elsewhere. Wait until it pauses") from None
            yield

    def _prune(self) -> None:
        """Delete old runs, but only finished ones, which hold nothing that the person said."""
        for path in self._folder.glob("*.json"):
            with suppress(FlowError, OSError):
                is_old = path.stat().st_mtime < time.time() - RETENTION_SECONDS
                if is_old and self.load(path.stem).status in FINISHED:
                    path.unlink()
                    path.with_suffix(".lock").unlink()
