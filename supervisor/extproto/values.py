"""What the messages of the extension protocol are made of. Sizes are UTF-8 bytes."""

from typing import Any, Literal, TypeAlias

import msgspec
from attrs import field, frozen
from msgspec import Raw

Role: TypeAlias = Literal["user", "assistant", "tool"]


class Json:
    """JSON that is passed on as it came, and decoded only for whoever reads `value`."""

    __slots__ = ("raw",)

    def __init__(self, raw: Raw) -> None:
        self.raw = raw

    @classmethod
    def of(cls, value: object) -> "Json":
        return cls(Raw(msgspec.json.encode(value)))

    @property
    def value(self) -> Any:
        return msgspec.json.decode(self.raw)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Json) and self.raw == other.raw

    def __repr__(self) -> str:
        return f"Json({bytes(self.raw)[:200]!r})"


@frozen
class Usage:
    """Tokens. `input_tokens` includes the `cached_tokens`."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
        )


@frozen
class ToolUse:
    """A model's wish to call a tool. `arguments` is the text that it wrote, JSON or not."""

    id: str
    tool: str
    arguments: str = "{}"


@frozen
class Image:
    """`data` is base64."""

    mime_type: str
    data: str


@frozen
class Message:
    """One message, in the same form for every provider.

    `calls` are an assistant's; `call_id` and `is_error` a tool's. `source` is empty for what the
    person or the model said, and otherwise names who added it.
    """

    role: Role
    text: str = ""
    calls: tuple[ToolUse, ...] = ()
    call_id: str = ""
    is_error: bool = False
    images: tuple[Image, ...] = ()
    turn: int = 0
    source: str = ""


@frozen
class RunLimits:
    """The loop enforces these. Under the gateway they are only advice."""

    max_turns: int = 24
    max_tool_calls: int = 40
    max_tool_result_len: int = 24 * 1024
    max_context_tokens: int = 300_000


@frozen
class RunInfo:
    """A run: one MCP client's connection ("gateway"), or one run of our own loop ("agent").

    `owner` is the `session_id`, or a unique token if there is no log. `scope_id` stands for the
    workspace. `services` are the host services that will answer.
    """

    owner: str
    front: Literal["gateway", "agent"] = "gateway"
    session_id: str = ""
    scope_id: str = "default"
    limits: RunLimits = field(factory=RunLimits)
    depth: int = 0
    durable: bool = False
    goal: str = ""
    services: tuple[str, ...] = ()
    delegates: tuple[str, ...] = ()


@frozen
class ToolCall:
    """A call on its way. Its `arguments` keep any `{{cred:NAME}}`."""

    id: str
    tool: str
    plugin: str
    arguments: Json
    bookkeeping: bool = False
    nested: bool = False


@frozen
class Trace:
    """How a call went. If it was not `allowed`, `reason` says why."""

    call_id: str
    tool: str
    plugin: str
    args: Json
    allowed: bool = True
    reason: str = ""
    error: bool = False
    bookkeeping: bool = False
    latency_ms: float = 0
    result_meta: dict[str, Any] = field(factory=dict)
    result_ref: str = ""
    idempotency_key: str = ""


@frozen
class Memory:
    id: str
    text: str


@frozen
class Option:
    label: str
    description: str = ""
