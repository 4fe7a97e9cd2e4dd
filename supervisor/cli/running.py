"""Run a command's body beside a kernel: its log on stderr, and a clean stop on a signal."""

import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress

import click
import trio

from supervisor.cli.choosing import expecting_faults
from supervisor.embed import Setup, assemble
from supervisor.kernel import Event, Kernel
from supervisor.kernel.events import describe
from supervisor.launch import Sandbox
from supervisor.store import Config, load_config
from supervisor.text import printable

TROUBLE = {"diagnostic", "notice", "ejected", "refused"}
EVERYTHING = TROUBLE | {"running", "exited", "backoff", "output"}


def chosen_plugins(folders: tuple[str, ...], path: str | None) -> tuple[tuple[str, ...], Config]:
    """The folders named, or else the configured ones, with the config."""
    with expecting_faults():
        config = load_config(path)
    if not (folders or config.plugins):
        where = config.file
        raise click.ClickException(f"no plugins. Name a plugin's folder, or list some in {where}")
    return folders or tuple(config.by_path), config


def run_kernel(
    main: Callable[[Kernel], Awaitable[int]],
    folders: tuple[str, ...],
    config: str | None,
    data_dir: str | None,
    sandbox: Sandbox | None,
    workspace: str | None,
    serving: bool = False,
) -> int:
    with expecting_faults():
        kernel = assemble(Setup(folders, config, data_dir, sandbox, workspace))
    if not (kernel.plugins or kernel.rejected):
        chosen_plugins(folders, config)
    for plugin, found in kernel.diagnostics().items():
        _write("".join(_line(Event("diagnostic", plugin, "", describe(each))) for each in found))
    if not kernel.plugins:
        return 1
    try:
        return trio.run(_run, main, kernel, serving)
    except ExceptionGroup as group:
        # A failure to print, such as a closed pipe, is reported like any other of its kind.
        raise next((e for e in group.exceptions if isinstance(e, OSError)), group) from None


async def _run(main: Callable[[Kernel], Awaitable[int]], kernel: Kernel, serving: bool) -> int:
    status, working = 0, trio.CancelScope()

    async def stop_on_signal() -> None:
        nonlocal status
        async for number in signals:
            status = 0 if serving else 128 + number
            working.cancel()

    with (
        trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals,
        kernel.watch() as events,
    ):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_on_signal)
            nursery.start_soon(_log, events, EVERYTHING if serving else TROUBLE, nursery)
            async with kernel.running():
                with working:
                    status = await main(kernel)
            nursery.cancel_scope.relative_deadline = 1
    return status


async def _log(
    events: trio.MemoryReceiveChannel[Event], kinds: set[str], nursery: trio.Nursery
) -> None:
    async for event in events:
        if event.kind in kinds:
            # In a thread, because a client that never reads our stderr must not stall the kernel.
            await trio.to_thread.run_sync(_write, _line(event), abandon_on_cancel=True)
    nursery.cancel_scope.cancel()


def _line(event: Event) -> str:
    who = "/".join(filter(None, (event.plugin, event.name[:80])))
    kind = {"output": "says", "diagnostic": "", "notice": ""}.get(event.kind, event.kind)
    return printable(": ".join(filter(None, ("plugsup", who, kind, event.message))), 4000) + "\n"


def _write(text: str) -> None:
    with suppress(OSError):
        os.write(2, text.encode())
