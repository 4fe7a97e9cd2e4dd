"""What the loop asks of a model, whichever provider is behind it."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

from attrs import field, frozen

from supervisor.extproto.values import Message, Usage

# Hears the answer's text as it comes. None takes back all of it: the attempt failed.
OnText: TypeAlias = Callable[[str | None], None]


@frozen
class ModelRequest:
    system: str
    messages: tuple[Message, ...]
    # MCP tool definitions.
    tools: tuple[Mapping[str, Any], ...] = ()
    # False forbids calls, and keeps the tools in the cached prefix.
    may_call: bool = True
    max_tokens: int | None = None
    # How many of the last messages are for this request alone, and not worth caching.
    passing: int = 0


@frozen
class ModelReply:
    message: Message
    usage: Usage = field(factory=Usage)
    # Whether it stopped at the limit of output tokens.
    is_cut_off: bool = False
    # The `name` of the model that answered.
    model: str = ""


class ModelError(Exception):
    """Its text is one line with the cause, and holds no key."""

    def __init__(
        self,
        message: str,
        *,
        is_transient: bool = False,
        retry_after: float | None = None,
        is_too_long: bool = False,
    ) -> None:
        super().__init__(message)
        self.is_transient = is_transient
        self.retry_after = retry_after
        # The request did not fit the model's context window.
        self.is_too_long = is_too_long


class Model(Protocol):
    @property
    def name(self) -> str:
        """PROVIDER:NAME."""

    @property
    def window(self) -> int:
        """Its context window, in tokens."""

    async def complete(self, request: ModelRequest, on_text: OnText) -> ModelReply:
        """Raises `ModelError`."""
