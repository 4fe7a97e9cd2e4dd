"""A reply while it streams in, within bounds."""

from io import StringIO
from typing import Annotated, TypeAlias

from attrs import define, field
from msgspec import Meta

from supervisor.agent.models.estimate import estimate_usage
from supervisor.agent.models.interface import ModelError, ModelReply, ModelRequest, OnText
from supervisor.extproto.values import Message, ToolUse, Usage

MAX_CHARACTERS = 2 * 1024 * 1024
MAX_CALLS = 256

# Of tokens. A negative one would refund a budget.
TokenCount: TypeAlias = Annotated[int, Meta(ge=0, lt=2**32)]


@define
class PartialCall:
    id: str
    tool: str
    pieces: list[str] = field(factory=list)
    # The arguments, if no piece follows.
    otherwise: str = "{}"


class ReplyBuilder:
    """`open` has the call that is being written at each index of the stream."""

    def __init__(self, on_text: OnText) -> None:
        self.open: dict[int, PartialCall] = {}
        self.usage = Usage()
        self.is_cut_off = False
        self.is_whole = False
        self._on_text = on_text
        self._text = StringIO(newline="")
        self._calls: list[PartialCall] = []
        self._size = 0

    def say(self, text: str) -> None:
        if text:
            self._count(text)
            self._text.write(text)
            self._on_text(text)

    def begin(self, index: int, call: PartialCall) -> None:
        if len(self._calls) == MAX_CALLS:
            raise ModelError(f"its reply has more than {MAX_CALLS} tool calls")
        self._count(call.id + call.tool + call.otherwise)
        self._calls.append(call)
        self.open[index] = call

    def name(self, index: int, tool: str) -> None:
        self._count(tool)
        self.open[index].tool = tool

    def extend(self, index: int, arguments: str) -> None:
        if arguments and index in self.open:
            self._count(arguments)
            self.open[index].pieces.append(arguments)

    def finish(self, request: ModelRequest, model: str) -> ModelReply:
        if not self.is_whole:
            raise ModelError("its reply ended early", is_transient=True)
        if self.is_cut_off and self._calls and not self._calls[-1].pieces:
            # It would pass for a whole call that has no arguments.
            self._calls[-1].otherwise = "{"
        calls = (ToolUse(c.id, c.tool, "".join(c.pieces) or c.otherwise) for c in self._calls)
        message = Message("assistant", self._text.getvalue(), tuple(calls))
        usage = self.usage if self.usage.input_tokens else estimate_usage(request, message)
        return ModelReply(message, usage, self.is_cut_off, model)

    def _count(self, text: str) -> None:
        self._size += len(text)
        if self._size > MAX_CHARACTERS:
            raise ModelError(f"its reply is longer than {MAX_CHARACTERS} characters")
