"""Run the trials of some plugins, each in a kernel of its own. trial.py prints the outcomes."""

import signal
from collections.abc import Callable
from contextlib import ExitStack

import trio

from supervisor.bugs import log_bug
from supervisor.embed import new_kernel
from supervisor.kernel import Caller, ChildOptions, DesiredState, StartReport
from supervisor.settings import Limits
from supervisor.store import ConfigError
from supervisor.store.desired_state import KernelOptions, read_desired_state
from supervisor.store.trial_state import trial_state

TRIAL_SECONDS = 60.0
# Few enough that a slow start is the server's own doing.
TRIALS_AT_ONCE = 3
_CALLER = Caller("trial")

OnTried = Callable[[str, list[StartReport]], None]


def run_trials(names: list[str], config_file: str | None, on_tried: OnTried) -> bool:
    """Try each plugin, and pass its reports to `on_tried`. Return false if a signal ended that."""
    try:
        options = KernelOptions(tuple(names), config_file, cache_lists=True)
        desired, limits, _ = read_desired_state(options)
    except Exception as error:
        reports = _not_tried(error)
        for name in names:
            on_tried(name, reports)
        return True
    return trio.run(_run_all, names, desired, limits, on_tried)


async def _run_all(
    names: list[str], desired: DesiredState, limits: Limits, on_tried: OnTried
) -> bool:
    turns = trio.CapacityLimiter(TRIALS_AT_ONCE)

    async def run_one(name: str) -> None:
        async with turns:
            try:
                reports = await _try_plugin(name, desired, limits)
            except Exception as error:
                reports = _not_tried(error)
        on_tried(name, reports)

    async def stop_on_signal() -> None:
        await anext(signals)
        trials.cancel_scope.cancel()

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            async with trio.open_nursery() as trials:
                nursery.start_soon(stop_on_signal)
                for name in names:
                    trials.start_soon(run_one, name)
            nursery.cancel_scope.cancel()
    return not trials.cancel_scope.cancel_called


async def _try_plugin(name: str, desired: DesiredState, limits: Limits) -> list[StartReport]:
    config = next((each for each in desired.plugins if each.plugin.name == name), None)
    if config is None:
        raise ConfigError("it does not load. `plugsup check` says why")
    if not config.plugin.servers:
        return []
    with ExitStack() as scratch:
        trial = await trio.to_thread.run_sync(scratch.enter_context, trial_state(desired, config))
        async with new_kernel(trial, limits, ChildOptions()).running() as kernel:
            with trio.move_on_after(TRIAL_SECONDS):
                await kernel.start_servers(name, _CALLER)
            return await kernel.report_on(name, _CALLER)


def _not_tried(error: Exception) -> list[StartReport]:
    if isinstance(error, ConfigError | OSError):
        return [StartReport("", error=f"it could not be tried: {error}")]
    log_bug("a trial", error)
    return [StartReport("", error=f"plugsup had an internal error ({type(error).__name__})")]
