"""Spare most tests the trial launch of a tier, which is half the cost of starting a kernel."""

import functools
import os
import shutil
import tempfile

import trio

from supervisor.launch import Launcher
from supervisor.launch.backend import Backend
from supervisor.layout import HostPaths

REAL_PROBE = Backend.probe


@functools.cache
def _trial(tier):
    """A real trial's error, and whether it taught the backend to do without something."""
    with tempfile.TemporaryDirectory() as state:
        launcher = Launcher(HostPaths(os.path.realpath(state)), {}, os.environ, print)
        backend = launcher.tiers.backends[tier]
        before = repr(vars(backend))
        return trio.run(launcher.tiers.probe, tier), repr(vars(backend)) != before


def tier_error(tier):
    """Why this host lacks the tier, by a real trial. None if it has it."""
    error, _ = _trial(tier)
    return error


@functools.cache
def proven_tiers():
    """The tiers that passed a real trial at once, and the bubblewrap that they passed it with."""
    tiers = {tier for tier in ("namespace", "landlock") if _trial(tier) == (None, False)}
    return tiers, shutil.which("bwrap")


def skip_proven_trials(proven, patch=setattr):
    """Have the tiers in `proven`, a result of `proven_tiers`, pass their probe without a trial."""
    tiers, bwrap = proven

    async def probe_unless_proven(backend, plan_trial):
        tier = backend.features.tier
        has_same_program = tier != "namespace" or backend.programs == (bwrap,)
        if tier in tiers and has_same_program and backend.abi:
            return None
        return await REAL_PROBE(backend, plan_trial)

    patch(Backend, "probe", probe_unless_proven)
