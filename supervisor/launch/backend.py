"""The interface of a sandbox tier. linux/backends.py has one implementation for each tier."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack

import trio
from msgspec import Struct

from supervisor.launch.process import Process
from supervisor.launch.toolchain import Toolchains
from supervisor.launch.values import Features, LaunchSpec, RefusedError
from supervisor.settings import Tier

TRIAL_SECONDS = 20.0
TRIAL_HUNG = f"a trial launch hung for {TRIAL_SECONDS:g} s"


class TierReport(Struct, frozen=True):
    """What `plugsup doctor` says about one tier. The fields are the keys of its JSON.

    An available tier has `enforces`, `gaps`, and `limits`, which says whether each limit would be
    "hard" or "soft". An unavailable one has the reason in `fault`, and a `remedy`, which may go
    on with `commands`, the lines of a shell script.
    """

    tier: Tier
    available: bool
    enforces: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()
    fault: str | None = None
    remedy: str | None = None
    limits: Mapping[str, str] = {}
    commands: tuple[str, ...] = ()


class Backend(ABC):
    """One way to confine a process.

    `features` says what it can enforce, `probe` whether it works on this host, and `start` uses it.
    `programs` are those that it runs outside the sandbox, which no child may be able to replace.
    """

    features: Features
    programs: tuple[str, ...] = ()

    def __init__(self, toolchains: Toolchains) -> None:  # noqa: B027
        """`toolchains` is where to look for `programs`."""

    @abstractmethod
    async def start(self, spec: LaunchSpec, resources: ExitStack) -> Process:
        """Return once the program runs. The process takes over what `resources` holds.

        Raises RefusedError or OSError. The spec has `egress` only if `features.filters_hosts`.
        """

    async def probe(self, plan_trial: Callable[[ExitStack], LaunchSpec]) -> str | None:
        """Run a trial, which exits with 0 only if it is confined. Return why it failed, if it did.

        The trial has no limits, because setting them up may move plugsup into another cgroup.
        """
        try:
            with trio.fail_after(TRIAL_SECONDS), ExitStack() as fds, ExitStack() as resources:
                process = await self.start(plan_trial(fds), resources)
                result = await process.run_to_exit()
        except trio.TooSlowError:
            return TRIAL_HUNG
        except (RefusedError, OSError, RuntimeError) as error:
            return str(error)
        return None if result.ok else f"a trial launch ended with {result.exit}"

    def report(self, error: str | None) -> TierReport:
        """Describe the tier to the user, given the result of `probe`."""
        return TierReport(self.features.tier, available=error is None, fault=error)
