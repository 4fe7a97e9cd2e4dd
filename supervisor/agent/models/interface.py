"""The interface of a language model, the same for every provider.

`OnText` is a listener for the reply's text as it streams in. It is called with None when an
attempt has failed, which retracts all the text of that attempt.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

from attrs import field, frozen

from supervisor.extproto.values import Message, Usage

OnText: TypeAlias = Callable[[str | None], None]


@frozen
class ModelRequest:
    """One request to a model.

    tools: MCP tool definitions.
    may_call: False forbids tool calls. The tools are still sent, to keep the cached prefix.
    passing: how many of the last messages are for this request alone, and not worth caching.
    """

    system: str
    messages: tuple[Message, ...]
    tools: tuple[Mapping[str, Any], ...] = ()
    may_call: bool = True
    max_tokens: int | None = None
    passing: int = 0


@frozen
class ModelReply:
    """A model's answer to one request.

    is_cut_off: the reply stopped at the limit of output tokens.
    model: the `name` of the model that answered.
    """

    message: Message
    usage: Usage = field(factory=Usage)
    is_cut_off: bool = False
    model: str = ""


class ModelError(Exception):
    """A request to a model failed. The message is one line with the cause, and holds no API key.

    is_transient: the same request may succeed later, at the earliest in `retry_after` seconds.
    is_too_long: the request did not fit the model's context window.
    """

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
        self.is_too_long = is_too_long


class Model(Protocol):
    """A language model that can answer requests."""

    @property
    def name(self) -> str:
        """The model's name, as PROVIDER:NAME."""

    @property
    def window(self) -> int:
        """The size of the model's context window, in tokens."""

    async def complete(self, request: ModelRequest, on_text: OnText) -> ModelReply:
        """Answer the request, and stream the text to `on_text`. Raises `ModelError`."""
