"""Take one request to a child and bring back a result, whatever the child does meanwhile."""

from collections.abc import Mapping

import msgspec
import trio
from msgspec import Raw, Struct

from supervisor.ipc import Deadline, Error, NoReply, parse
from supervisor.kernel.client.permissions import MAX_QUESTION_VALUES, ROOTS
from supervisor.kernel.client.server_requests import PendingCall, ask_client
from supervisor.kernel.model.calls import Call, Question, ResultSummary, ToolResult, refusal
from supervisor.kernel.model.protocol import MISSING_CAPABILITY, RESERVED_CODES, URL_ELICITATION
from supervisor.kernel.servers.child import Child
from supervisor.kernel.servers.pool import ServerPool
from supervisor.text import has_more_values, printable

UNKNOWN = "The outcome of this call is unknown, and it was not sent again."
NOT_SENT = "This call was not sent."
MAX_ROUNDS = 32
MAX_QUESTIONS = 32


class _Asked(Struct):
    method: str
    params: Raw = Raw(b"{}")


class _InputRequired(Struct, rename="camel"):
    input_requests: dict[str, _Asked] = {}
    request_state: Raw = Raw()


async def call_tool(family: ServerPool, name: str, call: Call) -> ToolResult:
    """`name` is the child's own name for the tool."""
    return await deliver(family, "tools/call", {"name": name, "arguments": call.arguments}, call)


async def deliver(
    family: ServerPool, method: str, params: Mapping[str, object], call: Call
) -> ToolResult:
    """A modern child's questions go to a modern caller as they are, and are put to any other."""
    family.calls[ticket := object()] = call.caller
    try:
        for repeats in range(MAX_ROUNDS + 1):
            result = await _send(family, method, params, call)
            if result.outline.result_type != "input_required":
                return result
            if repeats == MAX_ROUNDS:
                break  # Nobody is asked a question whose answer would not be sent.
            outcome = await _settle_questions(family, result, call)
            if isinstance(outcome, ToolResult):
                return outcome
            params = {**params, **outcome}
            params = {key: value for key, value in params.items() if value is not None}
        return ToolResult.lost(f"{family.label}: it asked for input more than {MAX_ROUNDS} times.")
    finally:
        family.finish_call(ticket)


async def _send(
    family: ServerPool, method: str, params: Mapping[str, object], call: Call
) -> ToolResult:
    settings, began = family.settings, trio.current_time()
    ceiling = began + max(settings.max_call_time, settings.call_timeout)
    timeout = ceiling - began if call.is_long_running else settings.call_timeout
    deadline = Deadline(min(began + timeout, ceiling))
    flight = PendingCall(call, deadline, timeout, ceiling)
    # Asked anew each time: a child that has just asked for roots may no longer be this caller's.
    while child := family.child_for(call.caller):
        if not (conversation := child.current()):
            with trio.move_on_at(deadline.at):
                if await child.upcoming():
                    continue
            return unavailable(child)
        if method == "tools/call" and call.tool in family.listing.withheld:
            return refusal(call.tool, family.listing.why_withheld)  # It changed in a restart.
        try:
            reply = await conversation.call(method, params, flight)
        except trio.Cancelled:
            # The client gave up first, as one with the same timeout always does.
            conversation.note_unanswered(flight)
            raise
        finally:
            child.was_used = True
        if not isinstance(reply, NoReply):
            return _result(family, reply, call)
        reason = reply.reason
        if reply.timed_out:
            conversation.note_unanswered(flight)
            limit = "max_call_time" if deadline.at == ceiling else "call_timeout"
            reason = f"the call timed out after {deadline.at - began:.3g} s ({limit})."
        # Only a call that a dead process provably never read goes to its successor.
        if reply.reached or not reply.closed:
            fate = UNKNOWN if reply.reached else NOT_SENT
            return ToolResult.lost(f"{family.label}: {reason}\n{fate}")
    return ToolResult.lost(f"{family.label} {family.why_no_child}.\n{NOT_SENT}")


def unavailable(child: Child) -> ToolResult:
    late = child.state == "starting" or not child.trouble
    trouble = "it was not ready in time (call_timeout)." if late else child.trouble
    return ToolResult.lost(f"{child.label} is {child.state}: {trouble}\n{NOT_SENT}")


def _result(family: ServerPool, reply: Raw | Error, call: Call) -> ToolResult:
    if isinstance(reply, Error):
        text = f"{family.label}: error {reply.code}: {printable(reply.message)}"
        # Each of these two speaks of the caller, and only one era knows it.
        known = URL_ELICITATION if call.resumption is None else MISSING_CAPABILITY
        is_ours = reply.code in RESERVED_CODES and reply.code != known
        return ToolResult.failure(text, None if is_ours else reply)
    outline = parse(reply, ResultSummary)
    if isinstance(outline, Error):
        return ToolResult.lost(f"{family.label}: its reply is no tool result: {outline.message}")
    if outline.result_type not in (None, "complete", "input_required"):
        kind = printable(outline.result_type or "", 40)
        return ToolResult.lost(f"{family.label}: it answered {kind!r} in place of a result.")
    return ToolResult(reply, outline)


async def _settle_questions(
    family: ServerPool, result: ToolResult, call: Call
) -> ToolResult | dict[str, object]:
    """What to return to the caller, or what to add to the request for another round."""

    def failure(error: Error) -> ToolResult:
        return ToolResult.lost(f"{family.label}: it needs input, but {printable(error.message)}.")

    too_large = has_more_values(bytes(result.raw), MAX_QUESTION_VALUES)
    asked = Error(0, "asks too much") if too_large else parse(result.raw, _InputRequired)
    if isinstance(asked, Error) or len(asked.input_requests) > MAX_QUESTIONS:
        return failure(Error(0, "its request is malformed or too large"))
    questions: dict[str, Question] = {}
    for key, each in asked.input_requests.items():
        if each.method == ROOTS and (child := family.child_for(call.caller)):
            child.asked_for_roots(call.caller)
        capabilities = call.client.capabilities if call.client else {}
        question = family.leave.check_request(each.method, each.params, capabilities)
        if isinstance(question, Error):
            return failure(question)
        questions[key] = question
    if call.resumption is not None:
        members = msgspec.json.decode(result.raw, type=dict[str, Raw])
        vetted = {**members, "inputRequests": questions} if "inputRequests" in members else members
        return ToolResult(Raw(msgspec.json.encode(vetted)), result.outline)
    answers = await ask_client(call.client, questions) if questions and call.client else None
    if isinstance(answers, Error):
        return failure(answers)
    return {"inputResponses": answers, "requestState": asked.request_state or None}
