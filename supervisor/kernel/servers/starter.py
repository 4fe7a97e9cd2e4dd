"""Launch a server, or connect to it, with its secrets, variables, hosts and packages."""

import os
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import trio
from attrs import evolve
from msgspec import Struct

from supervisor.bundle import Diagnostic, RemoteServer, StdioServer
from supervisor.kernel.model.events import RUNTIME_SECTION
from supervisor.kernel.secrets.placeholders import ProcessSecrets
from supervisor.kernel.servers.context import KernelContext
from supervisor.kernel.servers.remote import connect_remote
from supervisor.kernel.servers.reporter import ServerReporter
from supervisor.kernel.servers.spec import ServerSpec
from supervisor.kernel.servers.variables import (
    resolve_variables,
    secret_names,
    with_plain_variables,
)
from supervisor.launch import LaunchAudit, LaunchRefusal, Process, RefusedError
from supervisor.launch.values import config_refusal
from supervisor.packages import PackageResolver

if TYPE_CHECKING:
    from supervisor.remote import RemoteConnection

ServerProcess: TypeAlias = "Process | RemoteConnection"


class StartedServer(Struct, frozen=True):
    """A new process or connection, and the secrets that it was given."""

    process: ServerProcess
    secrets: ProcessSecrets


def start_failure(message: str, *, is_our_bug: bool = False) -> LaunchRefusal:
    """A start that failed, and may be tried again."""
    origin = "plugsup" if is_our_bug else "mcp.json"
    return LaunchRefusal(Diagnostic(RUNTIME_SECTION, "connection-failure", origin, message))


class ServerStarter:
    """Turns a server's spec into a running process. All children of a pool use one starter."""

    def __init__(self, spec: ServerSpec, context: KernelContext, reporter: ServerReporter) -> None:
        self._spec, self._context, self._reporter = spec, context, reporter
        config, settings = spec.config, spec.settings
        announce = partial(reporter.emit, "refused")
        self._audit = LaunchAudit(reporter.audit, config.cli_name, announce)
        self._packages: PackageResolver | None = None
        if isinstance(spec.server, StdioServer):
            self._packages = PackageResolver(
                config.plugin,
                with_plain_variables(spec.server, settings),
                settings,
                settings.private_copy,
                config.cli_name,
                partial(reporter.emit, "notice"),
            )

    async def start(self, workspace: str | None) -> StartedServer | LaunchRefusal:
        try:
            return await self._start(workspace)
        except RefusedError as error:
            return error.refusal
        except Exception as bug:  # It must not end the other children.
            return start_failure(self._reporter.report_bug(bug), is_our_bug=True)

    def on_stderr(self, line: str) -> None:
        """Log a line of the server's output. It may show that a package needs preparing."""
        self._reporter.emit("output", line)
        if self._packages:
            self._packages.on_stderr(line)

    async def _start(self, workspace: str | None) -> StartedServer | LaunchRefusal:
        config, settings, context = self._spec.config, self._spec.settings, self._context
        if config.verify:
            await trio.to_thread.run_sync(config.verify)
        names = secret_names(settings, self._spec.server)
        secrets = await self._find_secrets(names)
        server, env = resolve_variables(config, self._spec.server, secrets, workspace)
        egress = self._audit.egress(settings.hosts, os.environ, secrets.mask.host)
        process: ServerProcess | LaunchRefusal
        if isinstance(server, RemoteServer):
            process = await connect_remote(
                config, server, secrets, egress.dialer, self._audit, context.limits.message_bytes
            )
        else:
            assert self._packages
            grants = evolve(settings, env=env)
            process = await context.launcher.launch(
                config.plugin, server, grants, egress, workspace, self._packages.resolve
            )
            self._packages.flush_advice()
        if isinstance(process, LaunchRefusal):
            return process
        local = process if isinstance(process, Process) else None
        self._audit.record_launch(
            settings, workspace, local, secrets=names, sampling=settings.sampling
        )
        return StartedServer(process, secrets)

    async def _find_secrets(self, names: list[str]) -> ProcessSecrets:
        def find() -> dict[str, str]:
            return {name: self._context.storage.find_secret(name) for name in names}

        try:
            # In a thread, since a keyring may wait for its password.
            values = await trio.to_thread.run_sync(find, abandon_on_cancel=True) if names else {}
        except (KeyError, IndexError):
            raise  # These lookup errors are bugs, and not a missing secret.
        except LookupError as missing:
            raise config_refusal(str(missing), rule="secret-unavailable") from None
        self._context.secrets.remember(values)
        return ProcessSecrets(values)
