"""Prepare the packages of each server and extension of one plugin."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from supervisor.bundle import Plugin, StdioServer
from supervisor.launch import Job, RefusedError
from supervisor.packages import commands, npm, uv
from supervisor.packages.cache import Installation, PackageCache, make_programs_executable
from supervisor.packages.commands import UNCONFINABLE, PackageRequest, UnpreparableError
from supervisor.packages.consent import ScriptConsent
from supervisor.packages.job_runner import JobRunner, PreparationError
from supervisor.packages.resolver import ships_packages

FIRST_START_SECONDS = 300


class PrepareOutcome(Struct, frozen=True):
    """What came of preparing one server. The fields are the keys of `plugsup prepare --json`.

    `scripts` are the packages whose install scripts were not run.
    """

    plugin: str
    server: str
    state: Literal["prepared", "current", "shipped", "unconfinable", "failed"]
    packages: tuple[str, ...] = ()
    scripts: tuple[str, ...] = ()
    message: str = ""

    @property
    def ok(self) -> bool:
        return self.state not in ("unconfinable", "failed")


class Preparation(Struct, frozen=True):
    """One run of `plugsup prepare` on one plugin.

    open_runner    Is called only if something must be fetched.
    update         Fetch again even what is in the cache.
    wants_scripts  Fetch again whatever was installed without its scripts.
    """

    plugin: Plugin
    cache: PackageCache
    open_runner: Callable[[], JobRunner]
    consent: ScriptConsent
    is_unconfined: bool
    update: bool = False
    wants_scripts: bool = False

    def run(self, servers: Sequence[StdioServer], keep: Iterable[str]) -> Iterator[PrepareOutcome]:
        """Prepare these servers. Those that ask for the same packages share one installation.

        Blocks. `keep` are the keys of other installations that must stay in the cache.
        """
        name = self.plugin.name
        requests: dict[str, PackageRequest] = {}
        users: dict[str, list[str]] = {}
        for server in servers:
            try:
                request = commands.read_command(server)
            except UnpreparableError as error:
                message = f"{error}. It can still download at launch, with a grant of the network"
                yield PrepareOutcome(name, server.name, "failed", message=message)
                continue
            if commands.is_container(server) and not self.is_unconfined:
                yield PrepareOutcome(name, server.name, "unconfinable", message=UNCONFINABLE)
            elif request and ships_packages(self.plugin.root, request):
                yield PrepareOutcome(name, server.name, "shipped", request.packages)
            elif request:
                requests.setdefault(request.key, request)
                users.setdefault(request.key, []).append(server.name)
        if requests:
            with self.cache.changing({*requests, *keep}):
                for key, request in requests.items():
                    outcome = self._install_if_needed(request)
                    yield from (replace(outcome, server=server) for server in users[key])

    def _install_if_needed(self, request: PackageRequest) -> PrepareOutcome:
        outcome = PrepareOutcome(self.plugin.name, server="", state="current")
        try:
            record = self.cache.find(request.key)
            is_forced = self.update or self.consent.first_start
            if not record or is_forced or (self.wants_scripts and record.skipped_scripts):
                record, outcome = self._install(request, record), replace(outcome, state="prepared")
        except OSError as error:
            reason = f"{error.filename or 'its packages'} cannot be used: {error.strerror or error}"
            return replace(outcome, state="failed", message=reason)
        except (PreparationError, RefusedError, RecursionError) as error:
            return replace(outcome, state="failed", message=str(error))
        return replace(outcome, packages=record.packages, scripts=record.skipped_scripts)

    def _install(self, request: PackageRequest, earlier: Installation | None) -> Installation:
        """Make a new installation. Refuses to drop the scripts or first start of `earlier`."""
        if request.options or request.repositories:
            raise PreparationError("plugsup does not follow its registry, repository or options")
        runner, tree = self.open_runner(), self.cache.new_tree(request.key)
        runner.on_progress(f"fetching {', '.join(request.packages)} with {request.manager}")
        install = npm.install if request.manager == "npm" else uv.install
        record = install(request, tree, runner, self.consent)
        if earlier and earlier.scripts_ran and record.skipped_scripts:
            raise PreparationError("its install scripts ran last time. To run them, add --scripts")
        if earlier and earlier.was_started and not self.consent.first_start:
            raise PreparationError("it had a first start last time. For one, add --first-start")
        make_programs_executable(tree)
        if not os.path.isfile(os.path.join(tree, record.program)):
            program = os.path.basename(record.program)[:80]
            message = f"{record.packages[0]} has no program {program!r}"
            if record.skipped_scripts:
                message += ". Its install scripts may make it: add --scripts"
            raise PreparationError(message)
        if self.consent.first_start:
            self._start_once(record, tree, runner)
            record = replace(record, was_started=True)
        self.cache.put(request.key, tree, record)
        return record

    def _start_once(self, record: Installation, tree: str, runner: JobRunner) -> None:
        """Start the program, so that it can download the rest of itself to its tree or its home."""
        program = os.path.join(tree, record.program)
        runner.on_progress(f"starting it once, {self.consent.network_note}")
        with runner.scratch() as home:
            job = Job((program,), writable=(home, tree), runtimes=(record.runtime,))
            # Its exit status is ignored: it has none of the arguments and secrets that it wants.
            runner.run(job, online=self.consent.online, stop_after=FIRST_START_SECONDS)
            for folder in (home, tree):
                make_programs_executable(folder)
            # The copy runs confined, since both homes may hold symlinks of the plugin's making.
            real_home = runner.home_of(self.plugin)
            argv = ("cp", "-RPn", f"{home}/.", real_home)
            runner.run(Job(argv, writable=(real_home,), readable=(home,)))


def wanted_keys(root: str, servers: Iterable[StdioServer]) -> Iterator[str]:
    """The cache keys of the installations that these servers start from."""
    for server in servers:
        with suppress(UnpreparableError):
            if (request := commands.read_command(server)) and not ships_packages(root, request):
                yield request.key
