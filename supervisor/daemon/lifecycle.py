"""The daemon's life: start, reload on SIGHUP, drain on SIGTERM."""

import gc
import os
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeAlias

import trio
from attrs import evolve

from supervisor.daemon.acceptor import Acceptor
from supervisor.daemon.control import ControlCommands, DaemonRefusalError
from supervisor.daemon.heap import keep_heap_small
from supervisor.daemon.listener import DaemonListener, listening
from supervisor.daemon.log import LogBuffer, open_log, write_diagnostics
from supervisor.daemon.systemd import SystemdNotifier
from supervisor.embed import ConfigError, KernelOptions, assemble, reload
from supervisor.kernel import ChildOptions, Kernel
from supervisor.telemetry import Meter, tracing
from supervisor.text import printable
from supervisor.version import VERSION

# For calls in flight, and then for their replies to be read.
IDLE_TIMEOUT = 600
DRAIN_SECONDS, PARTING_SECONDS = 30, 10
# A reply is on its way through the HTTP server for a moment after its call has ended.
HTTP_PARTING_SECONDS = 0.2

# Given the kernel and the meter, it serves until cancelled and reports its URL to `task_status`.
HttpFront: TypeAlias = Callable[..., Awaitable[Any]]


def for_many_clients(options: KernelOptions) -> KernelOptions:
    """The options of a daemon's kernel, whose children run only while someone uses them."""
    children = ChildOptions(idle_timeout=IDLE_TIMEOUT, single_workspace=False, forget_ejected=True)
    return evolve(options, cache_lists=True, children=children)


def run_daemon(setup: KernelOptions, path: str, group: str | None, http: HttpFront | None) -> None:
    """Serve until a signal. What keeps it from starting is a ConfigError or an OSError."""
    notifier = SystemdNotifier()
    with listening(path, group) as listener:
        # Whoever could replace the socket would hear all that the agents say.
        setup = evolve(for_many_clients(setup), private=(listener.path, f"{listener.path}.lock"))
        kernel = assemble(setup)
        gc.freeze()  # The modules stay for good, and would make each full collection slow.
        trio.run(_run, kernel, setup, listener, notifier, http)


async def _run(
    kernel: Kernel,
    setup: KernelOptions,
    listener: DaemonListener,
    notifier: SystemdNotifier,
    http: HttpFront | None,
) -> None:
    found = write_diagnostics(kernel)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(notifier.feed_watchdog)
            nursery.start_soon(keep_heap_small)
            async with open_log(kernel) as logbook:
                for event in found:
                    logbook.keep(event)
                with tracing(kernel):
                    daemon = _Daemon(kernel, setup, listener, notifier, logbook)
                    async with kernel.running():
                        await daemon.serve(signals, http)
            nursery.cancel_scope.cancel()


class _Daemon:
    def __init__(
        self,
        kernel: Kernel,
        setup: KernelOptions,
        listener: DaemonListener,
        notifier: SystemdNotifier,
        log: LogBuffer,
    ) -> None:
        self._kernel, self._setup, self._notifier = kernel, setup, notifier
        self._path = listener.path
        self._meter = Meter(kernel)
        control = ControlCommands(kernel, self._meter, log, self._reload, self._about)
        self._door = Acceptor(kernel, listener, control)
        self._began = time.monotonic()
        self._url: str | None = None
        self._config_fault: str | None = None
        self._reloading = trio.Lock()
        self._hangup = trio.Event()
        self._accepting, self._draining = trio.CancelScope(), trio.CancelScope()

    async def serve(self, signals: AsyncIterator[int], http: HttpFront | None) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._hear, signals)
            nursery.start_soon(self._reload_on_hangup)
            if http:
                try:
                    self._url = await nursery.start(http, self._kernel, self._meter)
                except ValueError as fault:
                    raise ConfigError(str(fault)) from None
                self._say(f"serving HTTP at {self._url}")
            self._say(f"listening on {self._path}")
            self._report_ready()
            with self._accepting:
                await self._door.accept(nursery)
            self._kernel.is_stopping = True
            self._notifier.send(STOPPING=1, STATUS="Letting calls finish")
            self._say(f"stopping. Calls have {DRAIN_SECONDS} s to finish; signal again to hurry")
            with self._draining:
                with trio.move_on_after(DRAIN_SECONDS):
                    await self._kernel.wait_until_idle()
                with trio.move_on_after(PARTING_SECONDS):
                    await self._door.see_out()
                await trio.sleep(HTTP_PARTING_SECONDS if http else 0)
            nursery.cancel_scope.cancel()

    async def _hear(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if number == signal.SIGHUP:
                self._hangup.set()
            elif self._accepting.cancel_called:
                self._draining.cancel()
            else:
                self._accepting.cancel()

    async def _reload_on_hangup(self) -> None:
        while True:
            await self._hangup.wait()
            self._hangup = trio.Event()
            with suppress(DaemonRefusalError):  # It is in the log.
                await self._reload()

    async def _reload(self) -> dict[str, str]:
        async with self._reloading:
            if self._accepting.cancel_called:
                raise DaemonRefusalError("the daemon is stopping")
            self._notifier.reloading()
            try:
                changes = await reload(self._kernel, self._setup)
            except (ConfigError, OSError) as fault:
                self._config_fault = printable(str(fault))
                self._say(message := f"not reloaded, and the old config stays: {fault}")
                raise DaemonRefusalError(printable(message)) from None
            else:
                self._config_fault = None
                listed = ", ".join(f"{plugin} {how}" for plugin, how in changes.items())
                self._say(f"reloaded: {listed or 'nothing changed'}")
                return changes
            finally:
                self._report_ready()

    def _report_ready(self) -> None:
        count = len(self._kernel.plugins)
        status = f"Serving {count} plugin{'s' * (count != 1)}"
        if self._config_fault:
            status += f" on the old config: {self._config_fault}"
        if not self._accepting.cancel_called:
            self._notifier.send(READY=1, STATUS=status)

    def _about(self) -> dict[str, object]:
        return {
            "pid": os.getpid(),
            "version": VERSION,
            "uptime": round(time.monotonic() - self._began),
            "agents": self._door.agents,
            "http": self._url,
            "plugins": list(self._kernel.plugins),
            "rejected": list(map(printable, self._kernel.rejected)),
            "config_error": self._config_fault,
        }

    def _say(self, message: str) -> None:
        self._kernel.log_notice(message)
