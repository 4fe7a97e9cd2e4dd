"""Take one call to a child and bring back a result, whatever the child does meanwhile."""

import trio
from msgspec import Raw

from supervisor.ipc import Deadline, Error, Lost, parse
from supervisor.kernel.calls import Call, Outline, Progress, ToolResult
from supervisor.kernel.child import Child
from supervisor.kernel.conversation import Conversation
from supervisor.kernel.dispatch import refusal
from supervisor.kernel.protocol import RESERVED_CODES
from supervisor.text import printable

UNKNOWN = "The outcome of this call is unknown, and it was not sent again."
NOT_SENT = "This call was not sent."


async def deliver(child: Child, name: str, call: Call) -> ToolResult:
    """`name` is the child's own name for the tool."""
    settings, began = child.settings, trio.current_time()
    ceiling = began + max(settings.max_call_time, settings.call_timeout)
    deadline = Deadline(began + settings.call_timeout)

    def on_progress(progress: Progress) -> None:
        deadline.at = min(trio.current_time() + settings.call_timeout, ceiling)
        if call.on_progress:
            call.on_progress(progress)

    while conversation := child.current() or await _upcoming(child, deadline):
        if call.tool in child.listing.withheld:  # It changed in the restart that we waited for.
            return refusal(call.tool, child.listing.why_withheld)
        try:
            reply = await conversation.call(name, call, deadline, on_progress)
        except trio.Cancelled:
            # The client gave up first, as one with the same timeout always does.
            conversation.doubt(deadline.at)
            raise
        if not isinstance(reply, Lost):
            return _result(child, reply)
        reason = reply.reason
        if reply.timed_out:
            conversation.doubt(deadline.at)
            limit = "max_call_time" if deadline.at == ceiling else "call_timeout"
            reason = f"the call timed out after {deadline.at - began:.3g} s ({limit})."
        # Only a call that a dead process provably never read goes to its successor.
        if reply.reached or not reply.closed:
            fate = UNKNOWN if reply.reached else NOT_SENT
            return ToolResult.failure(f"{child.label}: {reason}\n{fate}")
    return unavailable(child)


async def _upcoming(child: Child, deadline: Deadline) -> Conversation | None:
    with trio.move_on_at(deadline.at):
        return await child.upcoming()
    return None


def unavailable(child: Child) -> ToolResult:
    late = child.state == "starting" or not child.trouble
    trouble = "it was not ready in time (call_timeout)." if late else child.trouble
    return ToolResult.failure(f"{child.label} is {child.state}: {trouble}\n{NOT_SENT}")


def _result(child: Child, reply: Raw | Error) -> ToolResult:
    if isinstance(reply, Error):
        text = f"{child.label}: error {reply.code}: {printable(reply.message)}"
        return ToolResult.failure(text, None if reply.code in RESERVED_CODES else reply)
    outline = parse(reply, Outline)
    if isinstance(outline, Error):
        return ToolResult.failure(f"{child.label}: its reply is no tool result: {outline.message}")
    if outline.result_type not in (None, "complete"):
        return ToolResult.failure(
            f"{child.label}: it answered {printable(outline.result_type or '', 40)!r} in place "
            "of a result, and plugsup does not pass questions on to its clients."
        )
    return ToolResult(reply, outline)
