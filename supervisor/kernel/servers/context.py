"""What the children of one kernel share."""

from attrs import define, field

from supervisor.ipc import BufferBudget, Valve
from supervisor.kernel.model.calls import Caller, Client
from supervisor.kernel.model.events import Events, Notifier
from supervisor.kernel.model.storage import Storage
from supervisor.kernel.secrets.placeholders import KnownSecrets
from supervisor.launch import Launcher
from supervisor.settings import Limits, RestartPolicy


@define
class KernelContext:
    launcher: Launcher
    records: Storage
    policy: RestartPolicy
    limits: Limits
    events: Events
    # For a caller that names none.
    workspace: str | None = None
    # Whether children start on first use, and stop when idle.
    is_lazy: bool = False
    vault: KnownSecrets = field(factory=KnownSecrets)
    budget: BufferBudget = field()
    # A front shuts this while its only client is behind, and children's output then waits.
    intake: Valve = field(factory=Valve)
    # Rung at every change of any child's state.
    changed: Notifier = field(factory=Notifier)
    # The clients that can be reached between their requests, the latest last.
    clients: dict[Caller, Client] = field(factory=dict)

    @budget.default
    def _whole_budget(self) -> BufferBudget:
        return BufferBudget(self.limits.buffered_bytes)

    def share_of_budget(self) -> BufferBudget:
        """So that one plugin, or one client, cannot hoard what the others need."""
        part = max(self.limits.buffered_bytes // 4, self.limits.message_bytes)
        return BufferBudget(part, of=self.budget)
