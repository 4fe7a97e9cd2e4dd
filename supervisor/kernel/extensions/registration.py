"""An executable extension's entry in the registry, where it is a plugin like the host's own."""

from msgspec import Struct

from supervisor.extproto import methods
from supervisor.extproto.messages import Verdict
from supervisor.extproto.values import ToolCall
from supervisor.kernel.extensions.context import ExtensionContext
from supervisor.kernel.extensions.extension_run import ExtensionRun
from supervisor.kernel.model.calls import Caller
from supervisor.kernel.runs.registry import RegistrationError, Registry
from supervisor.kernel.runs.run import ExecutableExtension, Run
from supervisor.kernel.servers.pool import PoolState
from supervisor.settings import GATE_PRIORITY
from supervisor.text import printable


class Registration(ExecutableExtension):
    """Loads and unloads an extension, and makes its participant for each run.

    `runs` has those participants, until their run ends or the extension is unloaded.
    """

    def __init__(self, extension: ExtensionContext, registry: Registry) -> None:
        self.name = extension.spec.extension
        self.runs: dict[Caller, ExtensionRun] = {}
        self._extension = extension
        self._registry = registry
        self._is_loaded = False

    def register(self, registry: Registry) -> None:
        """Add the extension. A plugin's first extension also claims the seams that are granted."""
        spec = self._extension.spec
        if spec.name == spec.config.plugin.extensions[0].name:
            for power in spec.settings.powers:
                if power.startswith("seam:"):
                    self._claim(power.removeprefix("seam:"))
        registry.add_extension(self, self._extension.priority)

    async def begin_run(self, run: Run) -> ExtensionRun:
        participant = self.runs[run.caller] = ExtensionRun(self._extension, run, self.runs)
        return participant

    async def wait_until_begun(self, run: Run) -> None:
        if participant := self.runs.get(run.caller):
            await participant.wait_until_begun()

    def ensure_loaded(self) -> None:
        """Load the extension, unless it is retired or ejected. An ejected gate is loaded too."""
        pool, is_gate = self._extension.pool, self._extension.settings.gate
        if self._is_loaded or pool.is_retired or (pool.state is PoolState.EJECTED and not is_gate):
            return
        try:
            self._registry.load(self)
            self._is_loaded = True
        except RegistrationError as error:
            self._extension.warn(f"it is not loaded: {error}")

    def unload(self) -> None:
        if self._is_loaded:
            self._is_loaded = False
            self._registry.unload(self.name)
        for participant in self.runs.values():
            participant.sync.stop()
        self.runs.clear()

    def _claim(self, seam: str) -> None:
        """Claim a seam. If that is taken, a gate is loaded without it, so that it still guards."""
        try:
            self._registry.claim(seam, self)
        except RegistrationError as error:
            if not self._extension.settings.gate:
                raise
            self._extension.warn(f"it is loaded without its seam: {error}")


class MissingGate(Struct, frozen=True):
    """Stands in for a configured gate whose plugin did not load, and refuses every call."""

    plugin: str

    @property
    def name(self) -> str:
        return f"{printable(self.plugin, 200)} (missing gate)"

    def register(self, registry: Registry) -> None:
        registry.add_hook(methods.BEFORE_TOOL.name, self._refuse, GATE_PRIORITY)

    async def _refuse(self, call: ToolCall) -> Verdict:
        return Verdict(deny="this gate did not load. See `plugsup check`")
