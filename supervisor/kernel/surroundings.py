"""What the children of one kernel share."""

from attrs import define, field

from supervisor.ipc import Budget, Valve
from supervisor.kernel.calls import Caller, Client
from supervisor.kernel.events import Bell, Events
from supervisor.kernel.records import Records
from supervisor.kernel.secrets import Vault
from supervisor.kernel.settings import Limits, RestartPolicy
from supervisor.launch import Launcher


@define
class Surroundings:
    launcher: Launcher
    records: Records
    policy: RestartPolicy
    limits: Limits
    events: Events
    # For a caller that names none.
    workspace: str | None = None
    # Whether children start on first use, and stop when idle.
    is_lazy: bool = False
    vault: Vault = field(factory=Vault)
    budget: Budget = field()
    # A front shuts this while its only client is behind, and children's output then waits.
    intake: Valve = field(factory=Valve)
    # Rung at every change of any child's state.
    changed: Bell = field(factory=Bell)
    # The clients that can be reached between their requests, the latest last.
    clients: dict[Caller, Client] = field(factory=dict)

    @budget.default
    def _whole_budget(self) -> Budget:
        return Budget(self.limits.buffered_bytes)

    def share_of_budget(self) -> Budget:
        """So that one plugin, or one client, cannot hoard what the others need."""
        part = max(self.limits.buffered_bytes // 4, self.limits.message_bytes)
        return Budget(part, of=self.budget)
