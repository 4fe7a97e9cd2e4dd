"""Take one call to a child and bring back a result, whatever the child does meanwhile."""

import trio
from msgspec import Raw

from supervisor.ipc import Error, Lost, parse
from supervisor.kernel.calls import Call, Outline, Progress, ToolResult
from supervisor.kernel.child import Child
from supervisor.kernel.protocol import RESERVED_CODES
from supervisor.text import printable

UNKNOWN = "The outcome of this call is unknown, and it was not sent again."
NOT_SENT = "This call was not sent."


async def deliver(child: Child, name: str, call: Call) -> ToolResult:
    """`name` is the child's own name for the tool."""
    settings, began = child.settings, trio.current_time()
    ceiling = began + max(settings.max_call_time, settings.call_timeout)
    timeout = trio.CancelScope(deadline=began + settings.call_timeout)

    def on_progress(progress: Progress) -> None:
        timeout.deadline = min(trio.current_time() + settings.call_timeout, ceiling)
        if call.on_progress:
            call.on_progress(progress)

    conversation = None
    with timeout:
        while conversation := await child.conversation():
            try:
                reply = await conversation.call(name, call, on_progress)
            except trio.Cancelled:
                # Also when the client gave up first, as one with the same timeout always does.
                conversation.doubt(timeout.deadline)
                raise
            # Only a call that a dead process provably never read goes to its successor.
            if not (isinstance(reply, Lost) and reply.closed and not reply.reached):
                return _result(child, reply)
            conversation = None
        return unavailable(child)
    waited = f"{trio.current_time() - began:.3g} s"
    if conversation is None:
        return ToolResult.failure(f"{child.label}: it did not start within {waited}. {NOT_SENT}")
    limit = "max_call_time" if timeout.deadline == ceiling else "call_timeout"
    return ToolResult.failure(
        f"{child.label}: the call timed out after {waited} ({limit}). {UNKNOWN}"
    )


def unavailable(child: Child) -> ToolResult:
    trouble = child.trouble or "it has not listed its tools yet."
    return ToolResult.failure(f"{child.label} is {child.state}: {trouble}\n{NOT_SENT}")


def _result(child: Child, reply: Raw | Error | Lost) -> ToolResult:
    if isinstance(reply, Lost):
        fate = UNKNOWN if reply.reached else NOT_SENT
        return ToolResult.failure(f"{child.label}: {reply.reason}\n{fate}")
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
