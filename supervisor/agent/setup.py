"""What a run is configured with: the agent's options, and the seams that plugins have claimed.

A *seam* is a setting of the loop that has one provider: an option of `Agent`, or one of the host's
in-process plugins (docs/agent.md). A `Policy` returns a reason to refuse a call, or None. Given
None for the arguments, it returns a reason not to offer the tool at all.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace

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
Policy: TypeAlias = Callable[[Tool, dict[str, Any] | None], MaybeAwaitable[str | None]]
MessageSource: TypeAlias = Callable[[], MaybeAwaitable[Iterable[str]]]


class Seams(Struct, frozen=True):
    """The provider of each seam, under the seam's name.

    definition: the beginning of the system prompt.
    budget: returns whether the token budget is exhausted.
    step: is called before each turn, and may wait.
    steering, follow_up: return the person's messages for the next request, and after the finish.
    """

    model: Model
    retry: Retry = Retry()
    definition: str = ""
    limits: RunLimits = RunLimits()
    env: Mapping[str, Any] = {}
    policy: Policy | None = None
    goal: str = ""
    budget: Callable[[Usage], MaybeAwaitable[bool]] | None = None
    step: Callable[[Step], MaybeAwaitable[object]] | None = None
    session: JournalStore | None = None
    steering: MessageSource | None = None
    follow_up: MessageSource | None = None

    def for_child(self, definition: str) -> "Seams":
        """What a forked child inherits: all but the goal, the budget and the means to steer."""
        inherited = replace(self, goal="", budget=None, step=None, steering=None, follow_up=None)
        return replace(inherited, definition=definition)


class AgentSetup(Struct, frozen=True):
    """All the settings of a run. `delegates` makes the setup of each other agent, by name."""

    kernel: Kernel
    seams: Seams
    fallbacks: tuple[Model, ...]
    approve: Ask | None
    can_park: bool
    delegates: Mapping[str, Callable[[], "AgentSetup"]]

    @property
    def models(self) -> tuple[Model, ...]:
        return self.seams.model, *self.fallbacks


def resolve_seams(kernel: Kernel, options: Mapping[str, Any]) -> Seams:
    """Merge the options that are not None with the plugins' claims. Raises RegistrationError."""
    chosen = {seam: value for seam, value in options.items() if value is not None}
    for seam, (owner, provider) in kernel.seams.items():
        # A sandboxed extension that claims the goal enforces it, but does not say what it is.
        if seam in Seams.__struct_fields__ and not isinstance(provider, ExecutableExtension):
            if seam in chosen:
                raise RegistrationError(f"{owner} claims {seam}, which the agent was also given")
            chosen[seam] = provider
    if "model" not in chosen:
        raise RegistrationError("an agent needs a model. Pass one, or load a plugin that has one")
    return Seams(**chosen)


async def call_seam(seam: str, provider: Callable[..., MaybeAwaitable[T]], *args: object) -> T:
    """Call a seam's provider, which may be sync or async. Raises RunError if it fails."""
    try:
        answer = provider(*args)
        return await answer if inspect.isawaitable(answer) else answer
    except Exception as error:
        raise RunError(f"the {seam} seam failed: {error!r}") from error
