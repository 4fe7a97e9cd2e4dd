"""An executable extension's pool: it is launched and supervised like a server."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from attrs import evolve
from msgspec.structs import replace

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
from supervisor.kernel.runs.registry import Registry
from supervisor.kernel.servers.child import Child
from supervisor.kernel.servers.context import KernelContext
from supervisor.kernel.servers.pool import PoolState, ServerPool
from supervisor.kernel.servers.spec import ServerSpec, server_spec
from supervisor.launch import KIT_FOLDER
from supervisor.settings import secrets_named_in_text
from supervisor.text import printable

if TYPE_CHECKING:
    from supervisor.kernel.extensions.extension_run import ExtensionRun


def extension_spec(
    config: ConfiguredPlugin, program: StdioServer, context: KernelContext
) -> ServerSpec:
    """A server's spec, with the kit on PYTHONPATH and without the plugin's secrets."""

    def with_kit(variables: dict[str, str]) -> dict[str, str]:
        path = os.pathsep.join(filter(None, (variables.get("PYTHONPATH"), KIT_FOLDER)))
        return {**variables, "PYTHONPATH": path}

    plugin, settings = config.plugin.name, config.settings
    env = {key: value for key, value in settings.env.items() if not secrets_named_in_text(value)}
    settings = evolve(settings, secrets=(), env=with_kit(env) if "PYTHONPATH" in env else env)
    program = evolve(program, env=with_kit(dict(program.env)))
    # Only a bundled plugin's tools may go without a prefix.
    prefix = settings.prefix if config.is_bundled else settings.prefix or None
    return replace(
        server_spec(replace(config, settings=settings), program, context),
        id=f"{plugin} (tools of {program.name})",
        label=f"Plugin {plugin} (extension {printable(program.name, 80)})",
        storage_key=f":{program.name}",  # A server of its plugin may have the same name.
        prefix=prefix_of(plugin, None, prefix),
        noun="extension",
        origin="plugin.json",
        extension=f"{plugin}:{program.name}",
        max_requests=256,
    )


class ExtensionPool(ServerPool):
    """A pool that speaks the extension protocol, and is registered to take part in runs."""

    def __init__(
        self,
        spec: ServerSpec,
        context: KernelContext,
        budget: BufferBudget,
        on_change: Callable[[ServerPool], None],
        registry: Registry,
        *,
        is_ejected: bool,
    ) -> None:
        super().__init__(spec, context, budget, on_change, is_ejected=is_ejected)
        self.powers = Powers(spec.plugin, frozenset(spec.settings.powers), spec.settings.gate)
        # How many runs in a row have waited in vain for its answer to `begin_run`.
        self.late_begins = 0
        self.guests: dict[Caller, ExtensionRun] = {}
        self.enrolment = Registration(self, registry)
        self.enrolment.ensure_loaded()

    def new_client(self, connection: ChildConnection, child: Child) -> McpClient:
        return ExtensionClient(connection, child, self)

    def guests_of(self, child: Child) -> list["ExtensionRun"]:
        return [g for caller, g in self.guests.items() if self.scope_of(caller) == child.scope]

    def point_out(self, power: str) -> None:
        option = "--gate" if power == "gate" else f"--power {power}"
        remedy = f"To allow it: plugsup grant {self.spec.config.cli_name} {option}"
        message = f"it is not granted {power!r}, and goes without. {remedy}"
        self.reporter.warn("power-missing", message)

    def on_child_ejected(self) -> None:
        if self._has_single_child and not self.spec.settings.gate:
            self.enrolment.unload()
        super().on_child_ejected()

    def apply_to_all(self, cause: RestartCause) -> None:
        super().apply_to_all(cause)
        if self.state is PoolState.EJECTED and not self.spec.settings.gate:
            self.enrolment.unload()
        self.enrolment.ensure_loaded()

    def retire(self) -> None:
        super().retire()
        self.enrolment.unload()

    def _publish(self, has_changed: bool) -> None:
        self.enrolment.ensure_loaded()
        super()._publish(has_changed)
