"""What a run is configured with: the agent's options, and what the host's plugins have claimed."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from attrs import evolve, field, frozen

from supervisor.agent.journal import JournalStore
from supervisor.agent.models.interface import Model
from supervisor.agent.models.retry import Retry
from supervisor.agent.values import RunError
from supervisor.extproto.messages import Step
from supervisor.extproto.values import RunLimits, Usage
from supervisor.kernel import Ask, Kernel, Tool
from supervisor.kernel.runs.registry import RegistrationError
from supervisor.kernel.runs.run import ExecutableExtension

T = TypeVar("T")
MaybeAwaitable: TypeAlias = T | Awaitable[T]
# A reason to refuse the call. With None for arguments, a reason not to offer the tool.
Policy: TypeAlias = Callable[[Tool, dict[str, Any] | None], MaybeAwaitable[str | None]]
MessageSource: TypeAlias = Callable[[], MaybeAwaitable[Iterable[str]]]


@frozen
class Seams:
    """Each has the name of its seam in the registry."""

    model: Model
    retry: Retry = field(factory=Retry)
    definition: str = ""
    limits: RunLimits = field(factory=RunLimits)
    env: Mapping[str, Any] = field(factory=dict)
    policy: Policy | None = None
    goal: str = ""
    # Whether the budget is exhausted.
    budget: Callable[[Usage], MaybeAwaitable[bool]] | None = None
    step: Callable[[Step], MaybeAwaitable[object]] | None = None
    session: JournalStore | None = None
    steering: MessageSource | None = None
    follow_up: MessageSource | None = None

    def for_child(self, definition: str) -> "Seams":
        bare = evolve(self, goal="", budget=None, step=None, steering=None, follow_up=None)
        return evolve(bare, definition=definition)


@frozen
class AgentSetup:
    kernel: Kernel
    seams: Seams
    fallbacks: tuple[Model, ...]
    approve: Ask | None
    can_park: bool
    delegates: Mapping[str, Callable[[], "AgentSetup"]]


def resolve_seams(kernel: Kernel, options: Mapping[str, Any]) -> Seams:
    """Raises RegistrationError. An option that is None was not given."""
    chosen = {seam: value for seam, value in options.items() if value is not None}
    for seam, (owner, provider) in kernel.seams.items():
        # An extension that claims the goal enforces it, and does not say what it is.
        if seam in Seams.__match_args__ and not isinstance(provider, ExecutableExtension):
            if seam in chosen:
                raise RegistrationError(f"{owner} claims {seam}, which the agent was also given")
            chosen[seam] = provider
    if "model" not in chosen:
        raise RegistrationError(
            "an agent needs a model. Give it one, or load a plugin that has one"
        )
    return Seams(**chosen)


async def call_seam(seam: str, provider: Callable[..., MaybeAwaitable[T]], *arguments: object) -> T:
    """A provider may be sync or async. Raises RunError if it fails."""
    try:
        answer: Any = provider(*arguments)
        found: T = await answer if inspect.isawaitable(answer) else answer
    except Exception as fault:
        raise RunError(f"the {seam} seam failed: {fault!r}") from fault
    return found
