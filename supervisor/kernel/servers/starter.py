"""Start one server on the user's terms: with its secrets, variables, hosts and packages."""

import os
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import trio
from attrs import evolve
from msgspec import Struct

from supervisor.bundle import RemoteServer, StdioServer
from supervisor.egress import Allowlist, Dialer
from supervisor.kernel.model.events import EventKind
from supervisor.kernel.model.storage import ConfiguredPlugin
from supervisor.kernel.secrets.placeholders import ProcessSecrets
from supervisor.kernel.servers.context import KernelContext
from supervisor.kernel.servers.refusals import RefusalLog
from supervisor.kernel.servers.remote import connect_remote
from supervisor.kernel.servers.variables import (
    resolve_variables,
    secret_names,
    with_plain_variables,
)
from supervisor.launch import EgressSpec, LaunchRefusal, Process, RefusedError
from supervisor.packages import PackageResolver
from supervisor.text import printable

if TYPE_CHECKING:
    from supervisor.remote import RemoteConnection

Server: TypeAlias = StdioServer | RemoteServer
Running: TypeAlias = "Process | RemoteConnection"


class Started(Struct, frozen=True):
    process: Running
    secrets: ProcessSecrets


class ServerStarter:
    def __init__(self, member: ConfiguredPlugin, server: Server, around: KernelContext) -> None:
        self.is_remote = isinstance(server, RemoteServer)
        self._member = member
        self._server = server
        self._launcher, self._records, self._vault = around.launcher, around.records, around.vault
        self._events = around.events
        self._refusals = RefusalLog(member.cli_name, self.audit, partial(self._emit, "refused"))
        self._outfitter: PackageResolver | None = None
        if isinstance(server, StdioServer):
            settings, advise = member.settings, partial(self._emit, "notice")
            declared, wants_copy = with_plain_variables(server, settings), settings.private_copy
            self._outfitter = PackageResolver(
                member.plugin, declared, settings, wants_copy, member.cli_name, advise
            )

    def overhear(self, line: str) -> None:
        """Pass on a line of the server's output, which may tell why it is about to fail."""
        self._emit("output", line)
        if self._outfitter:
            self._outfitter.on_stderr(line)

    def audit(self, event: str, **facts: object) -> None:
        server = printable(self._server.name, 80)
        self._records.audit(event, self._member.plugin.name, server=server, **facts)

    async def start(self, message_bytes: int, workspace: str | None) -> Started | LaunchRefusal:
        settings, server = self._member.settings, self._server
        names = secret_names(settings, server)
        process: Running | LaunchRefusal
        try:
            if self._member.verify:
                await trio.to_thread.run_sync(self._member.verify)
            allowlist = Allowlist(settings.hosts)
            secrets = await self._find(names)
            server, env = resolve_variables(self._member, server, secrets, workspace)
            dialer = Dialer(
                allowlist, os.environ, lambda each: self._refusals.report(each, secrets.mask)
            )
            if isinstance(server, RemoteServer):
                process = await connect_remote(
                    self._member, server, secrets, dialer, self._refusals, message_bytes
                )
            else:
                assert self._outfitter is not None
                plugin, terms = self._member.plugin, evolve(settings, env=env)
                egress, equip = EgressSpec(dialer, allowlist.loopback), self._outfitter.resolve
                process = await self._launcher.launch(
                    plugin, server, terms, egress, workspace, equip
                )
                self._outfitter.flush_advice()
        except RefusedError as refused:
            return refused.refusal
        if isinstance(process, LaunchRefusal):
            return process
        grants = {key: getattr(settings, key) for key in ("read", "write", "hosts", "network")}
        grants |= {"env": list(settings.env), "secrets": names}
        where = (
            {"pid": process.pid, "sandbox": process.tier} if isinstance(process, Process) else {}
        )
        grants |= {"sampling": settings.sampling, "workspace": workspace}
        self.audit("launch", **where, grants=grants)
        return Started(process, secrets)

    def _emit(self, kind: EventKind, message: str) -> None:
        self._events.emit(kind, self._member.plugin.name, self._server.name, message)

    async def _find(self, names: list[str]) -> ProcessSecrets:
        def find() -> dict[str, str]:
            return {name: self._records.find_secret(name) for name in names}

        try:
            # A keyring may wait for its password.
            found = await trio.to_thread.run_sync(find, abandon_on_cancel=True) if names else {}
        except LookupError as missing:
            raise RefusedError(str(missing), rule="secret-unavailable", final=True) from None
        self._vault.remember(found)
        return ProcessSecrets(found)
