"""What a resume makes of the calls that it finds open."""

from attrs import evolve

from supervisor.agent import records
from supervisor.agent.session import AgentSession, OpenCall
from supervisor.agent.values import UNKNOWN, RunError
from supervisor.extproto.values import Message
from supervisor.text import printable

_FATES = {
    "unsent": "The run was interrupted, and this call was not made.",
    "ok": "This call succeeded, but the run was interrupted and its result is lost.",
    "error": "This call failed, but the run was interrupted and its result is lost.",
}
_UNKNOWN = (
    "The run was interrupted during this call. Its outcome is unknown, and it was not made again. "
    "Find out whether it took effect before you repeat it."
)


def _unknown_effects(session: AgentSession, goes_on: bool) -> dict[str, str]:
    """The calls, by invocation, that may or may not have had their effect.

    `goes_on` is whether the work is taken up as it stood, and not with a new request.
    """
    calls = {call.invocation: call for call in session.open.values()}
    found = {}
    for invocation, tool in session.in_flight.items():
        if not (call := calls.get(invocation)):
            found[invocation] = f"{tool} (called by an extension)"
        elif not (goes_on and call.can_be_taken_up):
            found[invocation] = f"{tool} {printable(call.use.arguments, 200)} ({call.use.id})"
    return found


def refuse_unknown(session: AgentSession, goes_on: bool) -> None:
    if found := _unknown_effects(session, goes_on):
        calls = "; ".join(found.values())
        raise RunError(f"it is unknown whether this took effect: {calls}", UNKNOWN)


def close_open_calls(session: AgentSession, goes_on: bool) -> list[str]:
    """Answer all that are not to be made now. Returns the nested ones of unknown outcome."""
    own = {call.invocation for call in session.open.values()}
    unknown = _unknown_effects(session, goes_on)
    for invocation in unknown:
        session.write(records.Done(invocation, "unknown"))
    for call in list(session.open.values()):
        if not (call.answer or (goes_on and _can_go_on(call))):
            text, is_error = _FATES.get(call.outcome, _UNKNOWN), call.outcome != "ok"
            message = Message("tool", text, call_id=call.use.id, is_error=is_error)
            session.write(records.Answered(evolve(message, turn=session.turn)))
    return [text for invocation, text in unknown.items() if invocation not in own]


def _can_go_on(call: OpenCall) -> bool:
    return call.outcome == "unsent" or (call.can_be_taken_up and call.outcome != "unknown")
