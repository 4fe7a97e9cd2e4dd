"""An executable extension's pool: it is launched and supervised like a server."""

import os
from collections.abc import Callable

from attrs import evolve
from msgspec.structs import replace

from supervisor.bundle import StdioServer
from supervisor.ipc import BufferBudget
from supervisor.kernel.client.mcp_client import ChildConnection, McpClient
from supervisor.kernel.extensions.context import ExtensionContext
from supervisor.kernel.extensions.extension_client import ExtensionClient
from supervisor.kernel.extensions.registration import Registration
from supervisor.kernel.model.names import prefix_of
from supervisor.kernel.model.restart import RestartCause
from supervisor.kernel.model.storage import ConfiguredPlugin
from supervisor.kernel.runs.registry import Registry
from supervisor.kernel.servers.child import Child
from supervisor.kernel.servers.context import KernelContext
from supervisor.kernel.servers.pool import PoolState, ServerPool
from supervisor.kernel.servers.spec import ServerSpec, server_spec
from supervisor.layout import KIT_FOLDER
from supervisor.settings import secrets_named_in_text
from supervisor.text import printable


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
    prefix = None if settings.prefix == "" and not config.is_bundled else settings.prefix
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
    """A pool that speaks the extension protocol, and is registered to take part in runs.

    An ejection unloads it from the registry, unless it is a gate, which must go on refusing calls.
    """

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
        self._extension = ExtensionContext(self)
        self._registration = Registration(self._extension, registry)
        self._registration.ensure_loaded()

    def new_client(self, connection: ChildConnection, child: Child) -> McpClient:
        return ExtensionClient(connection, child, self._extension, self._registration.runs)

    def on_child_ejected(self) -> None:
        if self._has_single_child and not self.spec.settings.gate:
            self._registration.unload()
        super().on_child_ejected()

    def apply_to_all(self, cause: RestartCause) -> None:
        super().apply_to_all(cause)
        if self.state is PoolState.EJECTED and not self.spec.settings.gate:
            self._registration.unload()
        self._registration.ensure_loaded()

    def retire(self) -> None:
        super().retire()
        self._registration.unload()

    def _publish(self, has_changed: bool) -> None:
        self._registration.ensure_loaded()
        super()._publish(has_changed)
