"""Collect a model's streamed reply, piece by piece, and enforce the limits on its size."""

from io import StringIO
from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from supervisor.agent.models.estimate import estimate_usage
from supervisor.agent.models.interface import ModelError, ModelReply, ModelRequest, OnText
from supervisor.extproto.values import Message, ToolUse, Usage

MAX_CHARACTERS = 2 * 1024 * 1024
MAX_CALLS = 256

# A negative count would refund a budget.
TokenCount: TypeAlias = Annotated[int, Meta(ge=0, lt=2**32)]


class PartialCall(Struct):
    """A tool call whose arguments are arriving in `pieces`. If none arrives, `default` is used."""

    id: str
    tool: str
    pieces: list[str] = []
    default: str = "{}"

    def finish(self) -> ToolUse:
        return ToolUse(self.id, self.tool, "".join(self.pieces) or self.default)


class ReplyBuilder:
    """One reply while it streams in. A wire format's `read_event` adds each event to it.

    open_calls: the call that is being written at each index of the stream.
    is_complete: the server has said that the reply is over.
    is_cut_off: the reply stopped at the limit of output tokens.
    """

    def __init__(self, on_text: OnText) -> None:
        self.open_calls: dict[int, PartialCall] = {}
        self.usage = Usage()
        self.is_complete = self.is_cut_off = False
        self._on_text = on_text
        self._text = StringIO(newline="")
        self._calls: list[PartialCall] = []
        self._size = 0

    def add_text(self, text: str) -> None:
        if text:
            self._count(text)
            self._text.write(text)
            self._on_text(text)

    def begin_call(self, index: int, call: PartialCall) -> None:
        if len(self._calls) == MAX_CALLS:
            raise ModelError(f"its reply has more than {MAX_CALLS} tool calls")
        self._count(call.id + call.tool + call.default)
        self._calls.append(call)
        self.open_calls[index] = call

    def set_tool(self, index: int, tool: str) -> None:
        self._count(tool)
        self.open_calls[index].tool = tool

    def add_arguments(self, index: int, piece: str) -> None:
        if piece and index in self.open_calls:
            self._count(piece)
            self.open_calls[index].pieces.append(piece)

    def finish(self, request: ModelRequest, model: str) -> ModelReply:
        if not self.is_complete:
            raise ModelError("its reply ended early", is_transient=True)
        if self.is_cut_off and self._calls:
            # With "{}", a call that was cut off would pass for a whole one without arguments.
            self._calls[-1].default = "{"
        calls = tuple(call.finish() for call in self._calls)
        message = Message("assistant", self._text.getvalue(), calls)
        usage = self.usage if self.usage.input_tokens else estimate_usage(request, message)
        return ModelReply(message, usage, self.is_cut_off, model)

    def _count(self, text: str) -> None:
        self._size += len(text)
        if self._size > MAX_CHARACTERS:
            raise ModelError(f"its reply is longer than {MAX_CHARACTERS} characters")
