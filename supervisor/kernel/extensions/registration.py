"""An executable extension's place in the registry, where it is a plugin like the host's own."""

from typing import TYPE_CHECKING

from msgspec import Struct

from supervisor.extproto import methods
from supervisor.extproto.messages import Verdict
from supervisor.extproto.values import ToolCall
from supervisor.kernel.extensions.extension_run import ExtensionRun
from supervisor.kernel.runs.registry import RegistrationError, Registry
from supervisor.kernel.runs.run import ExecutableExtension, Run
from supervisor.kernel.servers.pool import PoolState
from supervisor.settings import GATE_PRIORITY
from supervisor.text import printable

if TYPE_CHECKING:
    from supervisor.kernel.extensions.pool import ExtensionPool


class Registration(ExecutableExtension):
    def __init__(self, family: "ExtensionPool", registry: Registry) -> None:
        self.name = family.spec.extension
        self.priority = (
            GATE_PRIORITY if family.spec.settings.gate else family.spec.settings.priority
        )
        self._family = family
        self._registry = registry
        self._is_loaded = False

    def register(self, registry: Registry) -> None:
        """The grant of a seam is its claim, by the plugin's first extension."""
        family = self._family
        if family.spec.name == family.spec.config.plugin.extensions[0].name:
            for power in family.spec.settings.powers:
                if power.startswith("seam:"):
                    self._claim(power.removeprefix("seam:"))
        registry.add_extension(self, self.priority)

    async def begin_run(self, run: Run) -> ExtensionRun:
        guest = self._family.guests[run.caller] = ExtensionRun(self._family, run)
        return guest

    async def await_guest(self, run: Run) -> None:
        if guest := self._family.guests.get(run.caller):
            await guest.arrive()

    def ensure_loaded(self) -> None:
        """Be loaded, unless it is ejected. A gate is even then, to refuse what it guards."""
        family = self._family
        if (
            self._is_loaded
            or family.is_retired
            or (family.state is PoolState.EJECTED and not family.spec.settings.gate)
        ):
            return
        try:
            self._registry.load(self)
            self._is_loaded = True
        except RegistrationError as fault:
            family.reporter.warn("extension-failed", f"it is not loaded: {fault}")

    def unload(self) -> None:
        if self._is_loaded:
            self._is_loaded = False
            self._registry.unload(self.name)
        while self._family.guests:
            self._family.guests.popitem()[1].attendance.lapse()

    def _claim(self, seam: str) -> None:
        try:
            self._registry.claim(seam, self)
        except RegistrationError as fault:
            if not self._family.spec.settings.gate:
                raise
            self._family.reporter.warn("extension-failed", f"it goes without its seam: {fault}")


class MissingGate(Struct, frozen=True):
    """It stands in for a gate that cannot be run."""

    plugin: str

    @property
    def name(self) -> str:
        return f"{printable(self.plugin, 200)} (missing gate)"

    def register(self, registry: Registry) -> None:
        registry.add_hook(methods.BEFORE_TOOL.name, self._refuse, GATE_PRIORITY)

    async def _refuse(self, call: ToolCall) -> Verdict:
        return Verdict("this gate did not load. See `plugsup check`")
