"""Take one request to a server and bring back a result, whatever its process does meanwhile.

A request waits for a process that is starting or restarting. It is sent again only if a dead
process provably did not read it, or with the answers to a modern server's questions. A timeout, a
crash or a nonsensical reply becomes an error result. If the sandbox may be to blame for an error,
the result gains a text that says so (explanation.py).
"""

import msgspec
import trio
from msgspec import Raw, Struct

from supervisor.ipc import Deadline, Error, NoReply, parse
from supervisor.kernel.client.permissions import MAX_QUESTION_VALUES, MAX_QUESTIONS, ROOTS
from supervisor.kernel.client.server_requests import PendingCall, ask_client
from supervisor.kernel.model.calls import Call, Params, Question, ResultSummary, ToolResult, refusal
from supervisor.kernel.model.protocol import MISSING_CAPABILITY, RESERVED_CODES, URL_ELICITATION
from supervisor.kernel.servers.child import Child
from supervisor.kernel.servers.explanation import NOT_SENT, explain_error, explain_success
from supervisor.kernel.servers.pool import ServerPool
from supervisor.kernel.servers.setting_advice import with_set_command
from supervisor.text import has_more_values, printable

OUTCOME_UNKNOWN = "The outcome of this call is unknown, and it was not sent again."
# A process that is silent for this long about a cancelled call is probed.
HANG_SECONDS = 60
MAX_ROUNDS = 32


class _InputRequest(Struct):
    """One question in an `input_required` result."""

    method: str
    params: Raw = Raw(b"{}")


class _InputRequired(Struct, rename="camel"):
    """The result with which a modern server asks questions before it finishes a request."""

    input_requests: dict[str, _InputRequest] = {}
    request_state: Raw = Raw()


async def deliver(pool: ServerPool, method: str, params: Params, call: Call) -> ToolResult:
    """Send a request to the caller's child, and return its result.

    A modern server may answer with questions. If `call.resumption` is not None, they are the
    result. Otherwise we ask the call's client, and send the request again with the answers.
    """
    ticket, child = pool.begin_call(call.caller, call.tool), pool.child_for(call.caller)
    mark, began = child.audit.mark() if child else 0, trio.current_time()
    try:
        if child:
            await child.prepare_for_call()
        for rounds in range(MAX_ROUNDS + 1):
            sent_at = trio.current_time() if rounds else began
            result = await _send(pool, method, params, call, sent_at)
            if result.summary.result_type != "input_required":
                # A shared child may since have been kept for another workspace.
                if result.summary.is_error and child and child is pool.child_for(call.caller):
                    return explain_error(pool, child, method, call, result, mark, began)
                if child and method == "tools/call":
                    return explain_success(pool, child, call, result, mark)
                return result
            if rounds == MAX_ROUNDS:
                break  # Nobody is asked a question whose answer would not be sent.
            answers = await _relay_questions(pool, result, call)
            if isinstance(answers, ToolResult):
                return answers
            params = {**params, **answers}
            params = {key: value for key, value in params.items() if value is not None}
        return _lost(pool, f"it asked for input more than {MAX_ROUNDS} times.")
    finally:
        pool.end_call(ticket)
        if child:
            child.call_ended_at = trio.current_time()


async def _send(
    pool: ServerPool, method: str, params: Params, call: Call, began: float
) -> ToolResult:
    settings, call_timeout = pool.spec.settings, pool.spec.call_timeout
    ceiling = began + max(settings.max_call_time, call_timeout)
    timeout = ceiling - began if call.is_long_running else call_timeout
    deadline = Deadline(min(began + timeout, ceiling))
    pending = PendingCall(call, deadline, timeout, ceiling)
    # Looked up on each try: a shared child that asks for roots is narrowed to one workspace.
    while child := pool.child_for(call.caller):
        child.called_at = began
        if not (mcp_client := child.current_mcp_client()):
            with trio.move_on_at(deadline.at):
                if await child.wait_for_mcp_client():
                    continue
            break
        if method == "tools/call" and pool.listing.withholds_any:
            withheld = pool.withheld_in(call.caller.workspace)
            if call.tool in withheld.tools:  # It changed in a restart.
                return refusal(call.tool, withheld.reason)
        try:
            reply = await mcp_client.call(method, params, pending)
        except trio.Cancelled:
            # Most callers give up before we do, so look for a hang here too. But a server that
            # takes one call at a time may be busy with another, which is still wanted.
            if pool.count_calls(child) == 1:
                deadline.at = min(deadline.at, began + HANG_SECONDS)
            mcp_client.note_unanswered(pending)
            raise
        finally:
            child.note_use()
        if not isinstance(reply, NoReply):
            return _to_result(pool, reply, call)
        reason = reply.reason
        if reply.timed_out:
            mcp_client.note_unanswered(pending)
            is_capped = deadline.at == ceiling and settings.max_call_time > call_timeout
            limit = "max_call_time" if is_capped else "call_timeout"
            reason = f"the call timed out after {deadline.at - began:.3g} s ({limit})."
        if reply.reached or not reply.closed:
            reason = with_set_command(reason, pool.spec)
            return _lost(pool, f"{reason}\n{OUTCOME_UNKNOWN if reply.reached else NOT_SENT}")
        # The process died without reading the request, so it is safe to send to the next one.
    return unavailable(pool, child, call)


def unavailable(pool: ServerPool, child: Child | None, call: Call) -> ToolResult:
    """The result of a call that no process could take."""
    reason = child.explain_unavailable(call) if child else f"{pool.explain_no_child()}."
    return ToolResult.lost(f"{pool.spec.label} {reason}\n{NOT_SENT}")


def _lost(pool: ServerPool, reason: str) -> ToolResult:
    return ToolResult.lost(f"{pool.spec.label}: {reason}")


def _to_result(pool: ServerPool, reply: Raw | Error, call: Call) -> ToolResult:
    if isinstance(reply, Error):
        text = f"{pool.spec.label}: error {reply.code}: {printable(reply.message)}"
        if reply.code == URL_ELICITATION:
            reply, lines = pool.spec.permissions.explain_urls(reply, call.client)
            text = "\n".join([text, *lines])
        # Of MCP's reserved error codes, pass on only the one that the caller's era can act on.
        passed_on = MISSING_CAPABILITY if call.is_modern else URL_ELICITATION
        would_mislead = reply.code in RESERVED_CODES and reply.code != passed_on
        return ToolResult.failure(text, None if would_mislead else reply)
    summary = parse(reply, ResultSummary)
    if isinstance(summary, Error):
        return _lost(pool, f"its reply is no tool result: {summary.message}")
    if summary.result_type not in (None, "complete", "input_required"):
        kind = printable(summary.result_type or "", 40)
        return _lost(pool, f"it answered {kind!r} in place of a result.")
    return ToolResult(reply, summary)


async def _relay_questions(pool: ServerPool, result: ToolResult, call: Call) -> ToolResult | Params:
    """Return the result for the caller, or else the answers to add to the next request."""

    def failure(reason: str) -> ToolResult:
        return _lost(pool, f"it needs input, but {printable(reason)}.")

    is_too_large = has_more_values(bytes(result.raw), MAX_QUESTION_VALUES)
    asked = None if is_too_large else parse(result.raw, _InputRequired)
    if not isinstance(asked, _InputRequired) or len(asked.input_requests) > MAX_QUESTIONS:
        return failure("its request is malformed or too large")
    capabilities = call.client.capabilities if call.client else {}
    questions: dict[str, Question] = {}
    for key, request in asked.input_requests.items():
        if request.method == ROOTS and (child := pool.child_for(call.caller)):
            child.confine_to_workspace(call.caller)
        question = pool.spec.permissions.check_request(request.method, request.params, capabilities)
        if isinstance(question, Error):
            return failure(question.message)
        questions[key] = question
    if call.resumption is not None:
        members = msgspec.json.decode(result.raw, type=dict[str, Raw])
        checked = {**members, "inputRequests": questions} if "inputRequests" in members else members
        return ToolResult(Raw(msgspec.json.encode(checked)), result.summary)
    answers = await ask_client(call.client, questions) if questions and call.client else None
    if isinstance(answers, Error):
        return failure(answers.message)
    return {"inputResponses": answers, "requestState": asked.request_state or None}
