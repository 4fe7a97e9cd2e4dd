"""Choose a sandbox tier by trying it, and launch servers in it."""

import shutil
import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TypeAlias

import trio
from attrs import evolve

from supervisor.bundle import Plugin, StdioServer
from supervisor.launch.folders import HostPaths, temp_folder
from supervisor.launch.linux import landlock
from supervisor.launch.linux.listeners import EgressSpec
from supervisor.launch.linux.spawn import HostSupport, lift_file_limit, spawn
from supervisor.launch.planner import Planner
from supervisor.launch.process import Process
from supervisor.launch.toolchain import Toolchains
from supervisor.launch.values import Job, LaunchRefusal, LaunchSpec, RefusedError, ResolvedServer
from supervisor.quota.guard import LimitGuard
from supervisor.quota.limiter import Limiter
from supervisor.quota.values import OverQuotaError
from supervisor.settings import Grants, Sandbox, Tier

STRONGEST_FIRST: tuple[Tier, ...] = ("namespace", "landlock")
TRIAL_SECONDS = 20.0
RETRY_SECONDS = 60.0
LAUNCHES_AT_ONCE = 8
NO_SANDBOX = "Run `plugsup doctor`, or accept running unconfined with --sandbox none"
NO_HOSTS = (
    "`hosts` needs the namespace tier: the landlock tier gives no network or all of it. "
    'See `plugsup doctor`, or grant all of it with network = "host"'
)

# It blocks, and what it puts on the stack lasts as long as the process.
ServerResolver: TypeAlias = Callable[[StdioServer, HostPaths, ExitStack], ResolvedServer]


class Launcher:
    """Launches the servers of the plugins in `roots`, which maps their names to their folders."""

    def __init__(
        self,
        places: HostPaths,
        roots: dict[str, str],
        environ: Mapping[str, str],
        on_notice: Callable[[str], None],
    ) -> None:
        lift_file_limit()
        self._planner = Planner(places, roots, environ)
        self._environ = environ
        self.warden = Limiter()
        # Not from our PATH as it stands, which may hold a plugin's activated venv.
        toolchains = self._planner.toolchains
        bwrap = shutil.which("bwrap", path=":".join(toolchains.path))
        if bwrap and toolchains.is_reached_through_controlled(bwrap):
            bwrap = None
        self.host = HostSupport(landlock.abi_version(), bwrap)
        self._tried_at = 0.0
        self._on_notice = on_notice
        self._faults: dict[Tier, str | None] = {}
        self._told: set[str] = set()
        self._trying = trio.Lock()
        # A launch holds a descriptor for everything that its child will see.
        self._launching = trio.CapacityLimiter(LAUNCHES_AT_ONCE)

    @property
    def toolchains(self) -> Toolchains:
        return self._planner.toolchains

    async def launch(
        self,
        plugin: Plugin,
        server: StdioServer,
        terms: Grants,
        egress: EgressSpec,
        workspace: str | None,
        equip: ServerResolver = lambda server, *_: ResolvedServer(server),
    ) -> Process | LaunchRefusal:
        """Check everything afresh, and start the server. Never less confined than was asked."""

        def plan(tier: Tier, fds: ExitStack, lasting: ExitStack) -> LaunchSpec:
            planner = self._planner_for(workspace)
            if planner.roots.get(plugin.name) != plugin.root:
                raise RefusedError("it was reloaded meanwhile", final=True)
            outfit = equip(server, planner.places, lasting)
            return planner.plan(plugin.name, outfit, terms, tier, fds, lasting)

        return await self._start(plan, terms, egress)

    async def launch_job(self, job: Job, terms: Grants) -> Process | LaunchRefusal:
        return await self._start(partial(self._planner.plan_job, job, terms), terms, None)

    async def _start(
        self,
        make_plan: Callable[[Tier, ExitStack, ExitStack], LaunchSpec],
        terms: Grants,
        egress: EgressSpec | None,
    ) -> Process | LaunchRefusal:
        try:
            tier = await self._choose(terms.sandbox)
            if tier == "landlock" and terms.hosts and terms.network != "host":
                raise RefusedError(NO_HOSTS, rule="grant-refused", final=True)
            proxied = tier == "namespace" and terms.network != "host"
            async with self._launching:
                with ExitStack() as fds, ExitStack() as lasting:

                    def prepare() -> tuple[LaunchSpec, LimitGuard]:
                        plan = make_plan(tier, fds, lasting)
                        guard = self.warden.admit(terms, tier, plan.kept, plan.temp)
                        lasting.callback(guard.close)
                        return plan, guard

                    plan, guard = await trio.to_thread.run_sync(prepare)
                    way_out = egress if proxied else None
                    return await spawn(plan, tier, self.host, lasting, guard, way_out)
        except OverQuotaError as over:
            return RefusedError(str(over), rule="over-quota", final=True).refusal
        except RefusedError as refused:
            return refused.refusal
        except (OSError, ValueError, subprocess.SubprocessError) as fault:
            return RefusedError(f"it could not be launched: {fault}").refusal

    def reconfigure(self, places: HostPaths, roots: dict[str, str]) -> None:
        """For every launch from now on."""
        self._planner = Planner(places, roots, self._environ)

    def _planner_for(self, workspace: str | None) -> Planner:
        """What plugins can write depends on the workspace, and on all earlier ones."""
        planner, places = self._planner, self._planner.places
        if workspace == places.workspace and workspace is not None:
            return planner
        vital = (*places.protected, *filter(None, [self.host.bwrap]))
        return planner.elsewhere(evolve(places, workspace=workspace, protected=vital))

    async def fault(self, tier: Tier) -> str | None:
        """Why this host cannot give the tier, if it cannot. An unusable state folder raises."""
        async with self._trying:
            if all(self._faults.values()) and trio.current_time() > self._tried_at + RETRY_SECONDS:
                self._faults.clear()  # Nothing worked, but that may have passed.
            if tier not in self._faults:
                with temp_folder(self._planner.places) as canary:
                    self._faults[tier] = await self._try(tier, canary)
                self._tried_at = trio.current_time()
            return self._faults[tier]

    async def _choose(self, sandbox: Sandbox) -> Tier:
        if sandbox == "none":
            self._tell("the sandbox is off, as asked: such a plugin has all of your rights")
            return sandbox
        faults = []
        for tier in STRONGEST_FIRST if sandbox == "auto" else (sandbox,):
            if fault := await self.fault(tier):
                faults.append(f"the {tier} tier is unavailable ({fault})")
                continue
            if faults:
                self._tell(f"{faults[0]}; using the {tier} tier. See `plugsup doctor`")
            return tier
        message = f"no sandbox: {' and '.join(faults)}. {NO_SANDBOX}"
        raise RefusedError(message, final=True)

    async def _try(self, tier: Tier, canary: str) -> str | None:
        if tier == "landlock" and not self.host.abi:
            return "Linux offers no Landlock here"
        try:
            with trio.fail_after(TRIAL_SECONDS), ExitStack() as fds, ExitStack() as lasting:
                plan = self._planner.plan_trial(canary, fds)
                process = await spawn(plan, tier, self.host, lasting)
                try:
                    await process.wait()
                    ended = await process.kill()
                finally:
                    await process.close()
        except trio.TooSlowError:
            return f"a trial launch hung for {TRIAL_SECONDS:g} s"
        except (RefusedError, OSError, RuntimeError) as fault:
            return str(fault)
        return f"a trial launch ended with {ended}" if ended.status else None

    def _tell(self, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            self._on_notice(notice)
