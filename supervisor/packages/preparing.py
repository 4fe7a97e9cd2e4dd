"""Prepare each server and extension of one plugin."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Literal

import msgspec
from attrs import evolve, frozen

from supervisor.bundle import Plugin, StdioServer
from supervisor.launch import Job, RefusedError
from supervisor.packages import npm, uv
from supervisor.packages.cache import InstallationRecord, PackageCache
from supervisor.packages.commands import (
    UNCONFINABLE,
    PackageRequest,
    UnpreparableError,
    is_container,
    read_command,
)
from supervisor.packages.consent import ScriptConsent
from supervisor.packages.job_runner import JobRunner, PreparationError
from supervisor.packages.resolver import ships_packages

FIRST_START_SECONDS = 300


@frozen
class PrepareOutcome:
    plugin: str
    server: str
    state: Literal["prepared", "current", "shipped", "unconfinable", "failed"]
    packages: tuple[str, ...] = ()
    # The packages whose install scripts were not run.
    scripts: tuple[str, ...] = ()
    message: str = ""

    @property
    def ok(self) -> bool:
        return self.state not in ("unconfinable", "failed")


@frozen
class Preparation:
    plugin: Plugin
    shelf: PackageCache
    open_workshop: Callable[[], JobRunner]
    consent: ScriptConsent
    is_unconfined: bool
    # Whether to fetch again what is there already, and what is there without its scripts.
    update: bool = False
    wants_scripts: bool = False

    def run(
        self, servers: Sequence[StdioServer], spared: Iterable[str]
    ) -> Iterator[PrepareOutcome]:
        """Blocks. Servers that ask for the same packages share one installation.

        `spared` are the keys of other installations that must stay on the shelf.
        """
        name, requests = self.plugin.name, dict[str, list[tuple[str, PackageRequest]]]()
        for server in servers:
            try:
                request = read_command(server)
            except UnpreparableError as fault:
                message = f"{fault}. It can still download at launch, with a grant of the network"
                yield PrepareOutcome(name, server.name, "failed", message=message)
                continue
            if is_container(server) and not self.is_unconfined:
                yield PrepareOutcome(name, server.name, "unconfinable", message=UNCONFINABLE)
            elif request and ships_packages(self.plugin.root, request):
                yield PrepareOutcome(name, server.name, "shipped", request.packages)
            elif request:
                requests.setdefault(request.key, []).append((server.name, request))
        if requests:
            with self.shelf.changing({*requests, *spared}):
                for sharers in requests.values():
                    outcome = self._settle(sharers[0][1])
                    yield from (evolve(outcome, server=server) for server, _ in sharers)

    def _settle(self, request: PackageRequest) -> PrepareOutcome:
        outcome = PrepareOutcome(self.plugin.name, "", "current")
        try:
            record = self.shelf.find(request.key)
            is_due = self.update or self.consent.first_start
            if not record or is_due or (self.wants_scripts and _skipped(record)):
                record, outcome = self._install(request, record), evolve(outcome, state="prepared")
        except OSError as fault:
            why = f"{fault.filename or 'its packages'} cannot be used: {fault.strerror or fault}"
            return evolve(outcome, state="failed", message=why)
        except (PreparationError, RefusedError, RecursionError) as fault:
            return evolve(outcome, state="failed", message=str(fault))
        return evolve(outcome, packages=record.packages, scripts=_skipped(record))

    def _install(
        self, request: PackageRequest, earlier: InstallationRecord | None
    ) -> InstallationRecord:
        shop, tree = self.open_workshop(), self.shelf.new_tree(request.key)
        shop.tell(f"fetching {', '.join(request.packages)} with {request.manager}")
        install = npm.install if request.manager == "npm" else uv.install
        record = install(request, tree, shop, self.consent)
        if earlier and earlier.scripts_ran and _skipped(record):
            raise PreparationError("its install scripts ran last time. To run them, add --scripts")
        if earlier and earlier.was_started and not self.consent.first_start:
            raise PreparationError("it had a first start last time. For one, add --first-start")
        shop.mend_modes(tree)
        if not os.path.isfile(os.path.join(tree, record.program)):
            remedy = ". Its install scripts may make it: add --scripts" * bool(_skipped(record))
            program = os.path.basename(record.program)[:80]
            raise PreparationError(f"{record.packages[0]} has no program {program!r}{remedy}")
        if self.consent.first_start:
            self._start_once(record, tree, shop)
            record = msgspec.structs.replace(record, was_started=True)
        self.shelf.put(request.key, tree, record)
        return record

    def _start_once(self, record: InstallationRecord, tree: str, shop: JobRunner) -> None:
        """For a package that downloads the rest of itself, beside its code or into its home."""
        online, program = self.consent.online, os.path.join(tree, record.program)
        shop.tell(f"starting it once, {'with' if online else 'without'} the network")
        with shop.scratch() as home:
            job = Job((program,), {}, (home, tree), (), (record.runtime,))
            # How it ends says nothing: it has none of the arguments and secrets that it wants.
            shop.run(job, online=online, enough=FIRST_START_SECONDS)
            for folder in (home, tree):
                shop.mend_modes(folder)
            # Confined, since both folders may hold symlinks of the plugin's making.
            lasting = shop.home_of(self.plugin)
            shop.run(Job(("cp", "-RPn", f"{home}/.", lasting), {}, (lasting,), (home,)))


def wanted_keys(root: str, servers: Iterable[StdioServer]) -> Iterator[str]:
    """Those of the installations that these servers start from."""
    for server in servers:
        with suppress(UnpreparableError):
            if (request := read_command(server)) and not ships_packages(root, request):
                yield request.key


def _skipped(record: InstallationRecord) -> tuple[str, ...]:
    return () if record.scripts_ran else record.scripts
