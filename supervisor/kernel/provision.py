"""Start one server on the user's terms: with its secrets, its variables and its hosts."""

import functools
import os
from typing import TYPE_CHECKING, TypeAlias

import trio
from attrs import evolve, frozen

from supervisor.bundle import RemoteServer, StdioServer
from supervisor.egress import Allowlist, Dialer
from supervisor.kernel.reaching import reach
from supervisor.kernel.records import Member
from supervisor.kernel.refusals import Refusals
from supervisor.kernel.secrets import Secrets, named_in_text
from supervisor.kernel.surroundings import Surroundings
from supervisor.launch import (
    WORKSPACE,
    Egress,
    Process,
    Refusal,
    RefusedError,
    find_workspace,
)
from supervisor.text import printable

if TYPE_CHECKING:
    from supervisor.remote import Link

Server: TypeAlias = StdioServer | RemoteServer
Running: TypeAlias = "Process | Link"


@frozen
class Started:
    process: Running
    secrets: Secrets


class Provision:
    def __init__(self, member: Member, server: Server, around: Surroundings) -> None:
        self.is_remote = isinstance(server, RemoteServer)
        self._member = member
        self._server = server
        self._launcher, self._records, self._vault = around.launcher, around.records, around.vault
        announce = functools.partial(around.events.emit, "refused", member.plugin.name, server.name)
        self._refusals = Refusals(member.handle, self.audit, announce)

    def audit(self, event: str, **facts: object) -> None:
        server = printable(self._server.name, 80)
        self._records.audit(event, self._member.plugin.name, server=server, **facts)

    async def start(self, message_bytes: int, workspace: str | None) -> Started | Refusal:
        settings, server = self._member.settings, self._server
        templates = settings.headers.get(server.name, {}) if self.is_remote else settings.env
        names = {*settings.secrets, *(n for t in templates.values() for n in named_in_text(t))}
        process: Running | Refusal
        try:
            allowlist = Allowlist(settings.hosts)
            secrets = await self._find(sorted(names))
            dialer = Dialer(
                allowlist, os.environ, lambda each: self._refusals.tell(each, secrets.mask)
            )
            if isinstance(server, RemoteServer):
                process = await reach(
                    self._member, server, secrets, dialer, self._refusals, message_bytes
                )
            else:
                terms = evolve(settings, env=self._variables(secrets, workspace))
                egress = Egress(dialer, allowlist.loopback)
                plugin = self._member.plugin
                process = await self._launcher.launch(plugin, server, terms, egress, workspace)
        except RefusedError as refused:
            return refused.refusal
        if isinstance(process, Refusal):
            return process
        grants = {key: getattr(settings, key) for key in ("read", "write", "hosts", "network")}
        grants |= {"env": list(settings.env), "secrets": sorted(names)}
        where = (
            {"pid": process.pid, "sandbox": process.tier} if isinstance(process, Process) else {}
        )
        grants |= {"sampling": settings.sampling, "workspace": workspace}
        self.audit("launch", **where, grants=grants)
        return Started(process, secrets)

    async def _find(self, names: list[str]) -> Secrets:
        def find() -> dict[str, str]:
            return {name: self._records.find_secret(name) for name in names}

        try:
            # A keyring may wait for its password.
            found = await trio.to_thread.run_sync(find, abandon_on_cancel=True) if names else {}
        except LookupError as missing:
            raise RefusedError(str(missing), rule="secret-unavailable", final=True) from None
        self._vault.keep(found)
        return Secrets(found)

    def _variables(self, secrets: Secrets, workspace: str | None) -> dict[str, str]:
        settings = self._member.settings
        variables = {name: secrets[name] for name in settings.secrets}
        for name, value in settings.env.items():
            # Apart, so that neither a folder's name nor a secret is read as a placeholder.
            first, *rest = map(secrets.fill_text, value.split(WORKSPACE))
            variables[name] = first + "".join(find_workspace(workspace) + each for each in rest)
        return variables
