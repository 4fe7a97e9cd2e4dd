"""Run the steps of preparing, each in a sandbox of its own. Everything blocks."""

import itertools
import math
import os
import stat
import subprocess
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

import trio
from attrs import evolve

from supervisor.bundle import Plugin
from supervisor.launch import HostPaths, Job, Launcher, LaunchRefusal, Process
from supervisor.launch.folders import open_home, temp_folder
from supervisor.launch.launcher import STRONGEST_FIRST
from supervisor.packages.copies import walk
from supervisor.settings import Grants, Quota

STEP_SECONDS = 1800
PULSE_SECONDS = 10
ASKING_SECONDS = 60
KEPT_BYTES = 16 * 1024


class PreparationError(Exception):
    """One line, with the remedy if there is one."""


class JobResult(NamedTuple):
    ok: bool
    # The end of what it wrote, and how it ended if it wrote nothing.
    output: str


class JobRunner:
    """`terms` are the plugin's, of which only the tier and the quota are used."""

    def __init__(
        self,
        places: HostPaths,
        roots: dict[str, str],
        terms: Grants,
        environ: Mapping[str, str],
        tell: Callable[[str], None],
    ) -> None:
        self.tell, self.environ = tell, environ
        self._places = places
        self._launcher = Launcher(places, roots, environ, tell)
        self.toolchains = self._launcher.toolchains
        # Caps that suit a small server would starve a package manager.
        usual = Quota()
        self._terms = Grants(
            sandbox=terms.sandbox,
            memory=max(terms.memory, 2 * usual.memory),
            temp=max(terms.temp, usual.temp),
            disk=max(terms.disk, usual.disk),
        )

    def scratch(self) -> AbstractContextManager[str]:
        return temp_folder(self._places)

    def home_of(self, plugin: Plugin) -> str:
        with ExitStack() as fds:
            return open_home(self._places, plugin.name, plugin.root, fds).path

    def ask(self, program: str, *arguments: str) -> str | None:
        """What a program of the user's says of its own set-up, away from any plugin's folder."""
        try:
            answer = subprocess.run(
                [self.toolchains.require(program), *arguments],
                cwd="/",
                env={**self.environ, "PATH": ":".join(self.toolchains.path)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=ASKING_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise PreparationError(f"{program} gave no answer in {ASKING_SECONDS} s") from None
        return None if answer.returncode else os.fsdecode(answer.stdout).strip()

    def mend_modes(self, tree: str) -> None:
        """Make programs executable: root's chmod may have done nothing in the sandbox."""
        for path, found in walk(tree) if os.geteuid() == 0 else ():
            if stat.S_ISREG(found.st_mode) and not found.st_mode & stat.S_IXUSR:
                with open(path, "rb") as file:
                    if file.read(4).startswith((b"#!", b"\x7fELF")):
                        os.fchmod(file.fileno(), 0o755)

    def run(self, job: Job, *, online: bool = False, enough: float = math.inf) -> JobResult:
        """After `enough` seconds it is ended, and that is no fault."""
        try:
            return trio.run(self._run, job, online, enough)
        except* KeyboardInterrupt:
            raise KeyboardInterrupt from None

    async def _run(self, job: Job, online: bool, enough: float) -> JobResult:
        terms = evolve(self._terms, network="host" if online else "none")
        # A server that may run unconfined need not be prepared so.
        for tier in STRONGEST_FIRST if terms.sandbox == "none" else ():
            if not await self._launcher.fault(tier):
                terms = evolve(terms, sandbox=tier)
                break
        process = await self._launcher.launch_job(job, terms)
        if isinstance(process, LaunchRefusal):
            raise PreparationError(process.diagnostic.message)
        output = bytearray()
        try:
            # Its input ends at once. The descriptor's number has to stay the process's own.
            os.dup2(process.stdout, process.stdin, inheritable=False)
            with trio.move_on_after(STEP_SECONDS) as deadline, trio.move_on_after(enough):
                async with trio.open_nursery() as nursery:
                    for fd in (process.stdout, process.stderr):
                        nursery.start_soon(_drain, fd, output)
                    nursery.start_soon(process.attend)
                    await self._wait(process)
                    nursery.cancel_scope.cancel()
            ended = await process.kill()
            with trio.move_on_after(1):
                for fd in (process.stdout, process.stderr):
                    await _drain(fd, output)
        finally:
            await process.close()
        if deadline.cancelled_caught or ended.breach:
            raise PreparationError(ended.breach or f"a step took over {STEP_SECONDS} s")
        return JobResult(not ended.status, output.decode(errors="replace").strip() or str(ended))

    async def _wait(self, process: Process) -> None:
        for seconds in itertools.count(PULSE_SECONDS, PULSE_SECONDS):
            with trio.move_on_after(PULSE_SECONDS):
                await process.wait()
                return
            self.tell(f"still at it, after {seconds} s")


async def _drain(fd: int, output: bytearray) -> None:
    while True:
        await trio.lowlevel.wait_readable(fd)
        if not (chunk := os.read(fd, 4 * KEPT_BYTES)):
            return
        output += chunk
        del output[:-KEPT_BYTES]
