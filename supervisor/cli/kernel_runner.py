"""Run a command's body beside a kernel: its log on stderr, and a clean stop on a signal."""

import gc
import signal
from collections.abc import Awaitable, Callable
from typing import Any

import click
import trio

from supervisor.cli.options import expected_errors
from supervisor.daemon.errors import unwrap_expected_errors
from supervisor.daemon.heap import keep_heap_small
from supervisor.daemon.log import PRIORITIES, open_log, write_diagnostics
from supervisor.embed import KernelOptions, assemble
from supervisor.kernel import Kernel
from supervisor.store import Config, load_config
from supervisor.telemetry import tracing

TROUBLE = {"diagnostic", "notice", "ejected", "refused"}


def folders_and_config(
    folders: tuple[str, ...], path: str | None
) -> tuple[tuple[str, ...], Config]:
    """The folders named, or else the configured ones, with the config."""
    with expected_errors():
        config = load_config(path)
    if not (folders or config.plugins):
        remedy = f"Name a plugin's folder, run `plugsup install`, or list some in {config.file}"
        raise click.ClickException(f"no plugins. {next(iter(config.damaged.values()), remedy)}")
    return folders or tuple(config.settings_by_root), config


def run_kernel(
    main: Callable[[Kernel], Awaitable[int]],
    serving: bool = False,
    needs_plugins: bool = True,
    **options: Any,
) -> int:
    """`options` are those of `KernelOptions`."""
    with expected_errors():
        kernel = assemble(setup := KernelOptions(**options))
    if needs_plugins and not (kernel.plugins or kernel.rejected):
        folders_and_config(setup.folders, setup.config)
    write_diagnostics(kernel)
    if not kernel.plugins and (needs_plugins or kernel.rejected):
        return 1
    gc.freeze()  # The modules stay for good, and would make each full collection slow.
    with unwrap_expected_errors():
        return trio.run(_run, main, kernel, serving)


async def _run(main: Callable[[Kernel], Awaitable[int]], kernel: Kernel, serving: bool) -> int:
    status, working = 0, trio.CancelScope()

    async def stop_on_signal() -> None:
        nonlocal status
        async for number in signals:
            status = 0 if serving else 128 + number
            working.cancel()

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_on_signal)
            if serving:
                nursery.start_soon(keep_heap_small)
            async with open_log(kernel, PRIORITIES if serving else TROUBLE, kept=0):
                with tracing(kernel):
                    async with kernel.running():
                        with working:
                            status = await main(kernel)
            nursery.cancel_scope.cancel()
    return status
