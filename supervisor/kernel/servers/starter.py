"""Launch a server, or connect to it, with its secrets, variables, hosts and packages."""

import os
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import trio
from attrs import evolve
from msgspec import Struct

from supervisor.bundle import Diagnostic, RemoteServer, StdioServer
from supervisor.egress import Allowlist, Dialer
from supervisor.kernel.model.events import RUNTIME_SECTION
from supervisor.kernel.secrets.placeholders import ProcessSecrets
from supervisor.kernel.servers.context import KernelContext
from supervisor.kernel.servers.refusals import RefusalLog
from supervisor.kernel.servers.remote import connect_remote
from supervisor.kernel.servers.reporter import ServerReporter
from supervisor.kernel.servers.spec import ServerSpec
from supervisor.kernel.servers.variables import (
    resolve_variables,
    secret_names,
    with_plain_variables,
)
from supervisor.launch import EgressSpec, LaunchRefusal, Process, RefusedError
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
        log_refusal = partial(reporter.emit, "refused")
        self._refusals = RefusalLog(config.cli_name, reporter.audit, log_refusal)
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
        allowlist = Allowlist(settings.hosts)
        names = secret_names(settings, self._spec.server)
        secrets = await self._find_secrets(names)
        server, env = resolve_variables(config, self._spec.server, secrets, workspace)
        dialer = Dialer(allowlist, os.environ, partial(self._refusals.report, mask=secrets.mask))
        process: ServerProcess | LaunchRefusal
        if isinstance(server, RemoteServer):
            process = await connect_remote(
                config, server, secrets, dialer, self._refusals, context.limits.message_bytes
            )
        else:
            assert self._packages
            grants, egress = evolve(settings, env=env), EgressSpec(dialer, allowlist.loopback)
            process = await context.launcher.launch(
                config.plugin, server, grants, egress, workspace, self._packages.resolve
            )
            self._packages.flush_advice()
        if isinstance(process, LaunchRefusal):
            return process
        self._audit_launch(process, names, workspace)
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
            raise RefusedError(str(missing), rule="secret-unavailable", final=True) from None
        self._context.secrets.remember(values)
        return ProcessSecrets(values)

    def _audit_launch(
        self, process: ServerProcess, secrets: list[str], workspace: str | None
    ) -> None:
        settings = self._spec.settings
        grants = {key: getattr(settings, key) for key in ("read", "write", "hosts", "network")}
        grants |= {"env": list(settings.env), "secrets": secrets}
        grants |= {"sampling": settings.sampling, "workspace": workspace}
        if isinstance(process, Process):
            self._reporter.audit("launch", pid=process.pid, sandbox=process.tier, grants=grants)
        else:
            self._reporter.audit("launch", grants=grants)
