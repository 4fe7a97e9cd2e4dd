"""An executable extension, launched and supervised like a server."""

import os
from typing import TYPE_CHECKING

from attrs import evolve

from supervisor.bundle import StdioServer
from supervisor.ipc import BufferBudget
from supervisor.kernel.client.mcp_client import ChildConnection, McpClient
from supervisor.kernel.extensions.extension_client import ExtensionClient
from supervisor.kernel.extensions.powers import Powers
from supervisor.kernel.extensions.registration import Registration
from supervisor.kernel.model.calls import Caller
from supervisor.kernel.model.names import prefix_of
from supervisor.kernel.model.restart import RestartCause
from supervisor.kernel.model.storage import ConfiguredPlugin
from supervisor.kernel.routing.publisher import ToolPublisher
from supervisor.kernel.runs.registry import Registry
from supervisor.kernel.servers.child import Child
from supervisor.kernel.servers.context import KernelContext
from supervisor.kernel.servers.pool import ServerPool
from supervisor.launch import KIT_FOLDER
from supervisor.settings import secrets_named_in_text

if TYPE_CHECKING:
    from supervisor.kernel.extensions.extension_run import ExtensionRun


class ExtensionPool(ServerPool):
    noun, origin, requests = "extension", "plugin.json", 256

    def __init__(
        self,
        member: ConfiguredPlugin,
        program: StdioServer,
        around: KernelContext,
        budget: BufferBudget,
        registry: Registry,
        offers: ToolPublisher,
    ) -> None:
        super().__init__(*_equipped(member, program), around, budget, offers.update)
        settings = self.settings
        # A stranger's tools are always prefixed.
        prefix = settings.prefix if member.is_bundled else settings.prefix or None
        self.prefix = prefix_of(self.plugin, None, prefix)
        # There are no eras to find out, and a server of its plugin may have the same name.
        self.era, self.key = "legacy", f":{self.name}"
        self.extension = f"{self.plugin}:{self.name}"
        self.powers = Powers(self.plugin, frozenset(settings.powers), settings.gate)
        # How many runs in a row have waited in vain for its answer to `begin_run`.
        self.late_begins = 0
        self.guests: dict[Caller, ExtensionRun] = {}
        self.enrolment = Registration(self, registry)
        self.offers = offers

    def __str__(self) -> str:
        return f"{self.plugin} (tools of {self.name})"

    def converse(self, line: ChildConnection, child: Child) -> McpClient:
        return ExtensionClient(line, child, self)

    def guests_of(self, child: Child) -> list["ExtensionRun"]:
        return [g for caller, g in self.guests.items() if self.scope_of(caller) == child.scope]

    def point_out(self, power: str) -> None:
        option = "--gate" if power == "gate" else f"--power {power}"
        remedy = f"To allow it: plugsup grant {self.member.cli_name} {option}"
        self.complain("power-missing", f"it is not granted {power!r}, and goes without. {remedy}")

    def offer(self, is_news: bool) -> None:
        self.enrolment.ensure_loaded()
        super().offer(is_news)

    def withdraw(self) -> None:
        if (self.is_ejected or self._has_one_child) and not self.settings.gate:
            self.enrolment.unload()
        super().withdraw()

    def operate(self, cause: RestartCause) -> None:
        super().operate(cause)
        self.enrolment.ensure_loaded()


def _equipped(
    member: ConfiguredPlugin, program: StdioServer
) -> tuple[ConfiguredPlugin, StdioServer]:
    """With the kit, and without its plugin's secrets."""

    def with_kit(variables: dict[str, str]) -> dict[str, str]:
        path = os.pathsep.join(filter(None, (variables.get("PYTHONPATH"), KIT_FOLDER)))
        return {**variables, "PYTHONPATH": path}

    settings = member.settings
    env = {key: value for key, value in settings.env.items() if not secrets_named_in_text(value)}
    bare = evolve(settings, secrets=(), env=with_kit(env) if "PYTHONPATH" in env else env)
    return evolve(member, settings=bare), evolve(program, env=with_kit(dict(program.env)))
