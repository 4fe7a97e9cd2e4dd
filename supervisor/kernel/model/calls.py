"""A tool, a call and its result, as every front sees them."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, TypeAlias

import msgspec
from attrs import evolve, field, frozen
from msgspec import Raw, Struct

from supervisor.extproto.values import Message, Trace
from supervisor.ipc import Error, parse


@frozen(cache_hash=True)
class Caller:
    """On whose behalf a call is made."""

    client: str = "embedded"
    run: str = ""
    workspace: str | None = None


class Progress(Struct, frozen=True, omit_defaults=True):
    progress: int | float
    total: int | float | None = None
    message: str | None = None


# Puts a question to the person. Only True is a yes; None is no answer.
Ask: TypeAlias = Callable[[str], Awaitable[bool | None]]


class Question(Struct, frozen=True):
    """A request of a child's, or of ours, to a client."""

    method: str
    params: Mapping[str, object]


class Client(Protocol):
    """The way back to an MCP client."""

    @property
    def capabilities(self) -> Mapping[str, Raw]:
        """Those of elicitation, sampling and roots that it has."""

    @property
    def log_level(self) -> str | None: ...

    def notify(self, method: str, params: object) -> None: ...

    async def ask(self, questions: Mapping[str, Question]) -> Mapping[str, Raw] | Error:
        """An answer for each key."""


class Call(Struct, frozen=True):
    """For a request other than a tool's, `tool` is the prompt's name or the URI."""

    tool: str
    arguments: Raw
    caller: Caller
    on_progress: Callable[[Progress], None] | None = None
    meta: Mapping[str, Raw] = {}
    ask: Ask | None = None
    client: Client | None = None
    # Set if the caller takes `input_required` results itself: what it sent in answer to one.
    resumption: Mapping[str, Raw] | None = None
    id: str = ""
    # For a nested call, the extensions that led to it, the one that made it last.
    chain: tuple[str, ...] = ()
    # Whether it may take `max_call_time` even without progress.
    is_long_running: bool = False


@frozen
class Tool:
    """`name` is the name to call it by. `plugin` is empty for plugsup's own tools."""

    name: str
    plugin: str
    description: str
    raw: bytes = field(repr=False)
    server: str = ""

    @property
    def definition(self) -> dict[str, Any]:
        """The whole MCP tool definition, with its `inputSchema`."""
        return msgspec.json.decode(self.raw, type=dict[str, Any])

    def without_output_schema(self) -> "Tool":
        """Clients refuse a result that does not fit it, as one that was replaced would not."""
        if b'"outputSchema"' not in self.raw:
            return self
        members = msgspec.json.decode(self.raw, type=dict[str, Raw])
        members.pop("outputSchema", None)
        return evolve(self, raw=msgspec.json.encode(members))


class ServerTools(Struct, frozen=True):
    """The tools of one server or extension, each with that server's own name for it.

    `noun` is "server" or "extension". `tools` is None if it has not been able to list them.
    """

    noun: str
    name: str
    tools: list[tuple[Tool, str]] | None


class ResultSummary(Struct, frozen=True, rename="camel"):
    """The little that we look at in a result. The rest is passed on unread."""

    result_type: str | None = None
    is_error: bool | None = None
    structured_content: Raw = Raw()


class _TextBlock(Struct):
    type: str = ""
    text: str = ""


class _TextContent(Struct):
    content: list[_TextBlock] = []


class CallEffects(Struct, frozen=True):
    """What the agent loop learns of a call besides its result."""

    trace: Trace
    contexts: list[Message]
    terminates: bool


class ToolResult(Struct, frozen=True):
    """An MCP tool result, kept as the bytes that the child sent."""

    raw: Raw
    outline: ResultSummary
    # Set when the failure is one that MCP reports as a JSON-RPC error.
    error: Error | None = None
    # Whether no result came: the child crashed, timed out, was not there or talked nonsense.
    is_lost: bool = False
    # Whether the tool is unknown, or policy, the user or a gate kept the call from it.
    is_refusal: bool = False
    aftermath: CallEffects | None = None

    @classmethod
    def of(cls, *content: Mapping[str, object]) -> "ToolResult":
        return cls(Raw(msgspec.json.encode({"content": content})), ResultSummary())

    @classmethod
    def failure(cls, text: str, error: Error | None = None) -> "ToolResult":
        result = {"content": [text_block(text)], "isError": True}
        return cls(Raw(msgspec.json.encode(result)), ResultSummary(is_error=True), error)

    @classmethod
    def lost(cls, text: str) -> "ToolResult":
        return msgspec.structs.replace(cls.failure(text), is_lost=True)

    @property
    def is_error(self) -> bool:
        return bool(self.outline.is_error)

    @property
    def text(self) -> str:
        """The text blocks, a line apart."""
        found = parse(self.raw, _TextContent)
        blocks = [] if isinstance(found, Error) else found.content
        return "\n".join(block.text for block in blocks if block.type == "text")

    @property
    def data(self) -> dict[str, Any]:
        """The whole result: `content`, `structuredContent`, `_meta` and whatever else."""
        try:
            return _ANY_OBJECT.decode(self.raw)
        except ValueError as fault:  # Valid JSON that Python refuses, such as a huge integer.
            return self.failure(f"The result cannot be decoded: {fault}").data

    def __repr__(self) -> str:
        return f"ToolResult({bytes(self.raw)[:500]!r})"


_ANY_OBJECT = msgspec.json.Decoder(dict[str, Any], float_hook=float)


def refusal(tool: str, reason: str) -> ToolResult:
    result = ToolResult.failure(f"{tool} was refused: {reason}.")
    return msgspec.structs.replace(result, is_refusal=True)


def text_block(text: str) -> dict[str, str]:
    # A file name that is not UTF-8 holds surrogates, which JSON cannot carry.
    return {"type": "text", "text": text.encode(errors="backslashreplace").decode()}
