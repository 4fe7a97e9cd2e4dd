"""A tool call that is not made, and why."""

from attrs import evolve
from msgspec import Struct

from supervisor.ipc import INVALID_PARAMS, Error
from supervisor.kernel.model.calls import ToolResult
from supervisor.text import printable


class Rejected(Struct, frozen=True):
    """`result` goes to the caller. `plugin`, `decision` and `facts` go to the audit log."""

    plugin: str
    decision: str
    result: ToolResult
    facts: dict[str, object] = {}


def unknown_tool(name: str) -> Rejected:
    message = f"Unknown tool: {printable(name, 100)}"
    result = ToolResult.failure(message, Error(INVALID_PARAMS, message))
    return Rejected("", "unknown", evolve(result, is_refusal=True))
