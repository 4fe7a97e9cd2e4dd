"""A trial launch is half the cost of a test's kernel, and mostly shows what is known already."""

import functools
import os
import shutil
import tempfile

import trio

from supervisor.launch import HostPaths, Launcher

TRY = Launcher._try


@functools.cache
def tier_error(tier):
    with tempfile.TemporaryDirectory() as state:
        launcher = Launcher(HostPaths(os.path.realpath(state)), {}, os.environ, print)
        return trio.run(launcher.fault, tier)


@functools.cache
def proven_tiers():
    """The tiers that passed a real trial, and the bubblewrap that they passed it with."""
    return {tier for tier in ("namespace", "landlock") if not tier_error(tier)}, shutil.which(
        "bwrap"
    )


def skip_proven_trials(tiers, bwrap):
    async def try_unless_proven(launcher, tier, canary):
        is_proven = tier in tiers and launcher.host.bwrap == bwrap and launcher.host.abi
        return None if is_proven else await TRY(launcher, tier, canary)

    return try_unless_proven


def patch_trials(proven, patch=setattr):
    """Skip the trial launch of the tiers in `proven`, a result of `proven_tiers`."""
    patch(Launcher, "_try", skip_proven_trials(*proven))
