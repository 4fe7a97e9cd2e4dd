"""Every method of the extension protocol, with its messages and the powers that it takes."""

from typing import Any, Generic, TypeVar

from attrs import frozen

from supervisor.extproto import messages as m
from supervisor.extproto import requests as r
from supervisor.extproto.values import Message, RunInfo, ToolCall

PROTOCOL_VERSION = 1

POWERS = {
    "calls": "see other plugins' calls and results",
    "rewrite": "replace other plugins' results, and what the model is shown",
    "context": "add text that the model reads",
    "transcript": "read the conversation",
    "control": "end a run, or keep it going",
    "self_gated": "have its own tools skip the gates",
    "blobs": "store texts for the length of a run",
    "log": "read the run's whole log",
    "invoke": "call any tool that the agent may",
    "model": "use the run's model, at your cost",
    "fork": "start child agents",
    "park": "pause a run to ask you",
    "seam:goal": "read and revise the goal",
    "seam:memory": "read the task, and put memories in the prompt",
    "seam:compaction": "read the conversation, and summarise it for the model",
}

ParamsT = TypeVar("ParamsT")
ResultT = TypeVar("ResultT")


@frozen(eq=False)
class Method(Generic[ParamsT, ResultT]):
    name: str
    params_type: type[ParamsT]
    result_type: type[ResultT]
    powers: tuple[str, ...] = ()
    is_notification: bool = False


INITIALIZE = Method("initialize", m.Hello, m.Welcome)
BEGIN_RUN = Method("begin_run", m.Beginning, m.Interest)
END_RUN = Method("end_run", m.Nothing, m.Nothing, is_notification=True)
HAND_OVER_STATE = Method("state", m.Handover, m.Nothing, is_notification=True)

CONTEXT_CONTRIBUTOR = Method("context_contributor", m.Values, m.Values, ("context",))
PROMPT_CONTRIBUTOR = Method("prompt_contributor", m.Goal, m.Text, ("context",))
NATIVE_STATE_CONTRIBUTOR = Method("native_state_contributor", m.Saving, m.Saved)
RUN_COMMAND_HANDLER = Method("run_command_handler", m.Command, m.CommandReply)
RUN_CONTROLLER = Method("run_controller", m.Step, m.Stop, ("control",))
STEP_INTERCEPTOR = Method("step_interceptor", m.Step, m.Contexts, ("context",))
NATIVE_CONTEXT_CONTRIBUTOR = Method("native_context_contributor", m.View, m.NewView, ("context",))
BEFORE_TOOL = Method("before_tool", ToolCall, m.Verdict)
TOOL_INTERCEPTOR = Method("tool_interceptor", m.Executed, m.Interception)
AFTER_TOOL = Method("after_tool", m.Executed, m.Interception)
BATCH_INTERCEPTOR = Method("batch_interceptor", m.Batch, m.Contexts, ("context",))
STOP_INTERCEPTOR = Method("stop_interceptor", m.Finish, m.Reopening, ("control",))
RUN_OBSERVER = Method("run_observer", m.Observation, m.Nothing, is_notification=True)
RUN_FINALIZER = Method("run_finalizer", m.Outcome, m.Objection)
RUN_CLOSER = Method("run_closer", m.Nothing, m.Nothing)
RECALL = Method("recall", m.Recall, m.Memories, ("seam:memory",))
SUMMARISE = Method("summarise", m.View, m.Text, ("seam:compaction",))

# These are for hooks in the host's own process, and no part of the protocol.
RUN_START = Method("run_start", RunInfo, m.Nothing)
RUN_END = Method("run_end", m.Outcome, m.Nothing)
TURN_START = Method("turn_start", m.Step, m.Nothing)
TURN_END = Method("turn_end", m.Step, m.Nothing)
MESSAGE_END = Method("message_end", Message, m.Nothing)
REQUEST = Method("request", m.View, m.Nothing)
COMPACTION = Method("compaction", m.View, m.Nothing)

SAVE_BLOB = Method("blobs/save", r.Blob, r.Stored, ("blobs",))
READ_BLOB = Method("blobs/read", r.BlobRange, r.BlobPage, ("blobs",))
READ_LOG = Method("log/read", r.LogRange, r.LogPage, ("log",))
INVOKE_TOOL = Method("tools/invoke", r.Invocation, r.Errand, ("invoke",))
START_TOOL = Method("tools/start", r.Invocation, r.Errand, ("invoke",))
WAIT_FOR_TOOLS = Method("tools/wait", r.Tickets, r.Errands, ("invoke",))
CANCEL_TOOLS = Method("tools/cancel", r.Tickets, r.Errands, ("invoke",))
CALL_MODEL = Method("model/call", r.Prompt, r.Completion, ("model",))
FORK = Method("agent/fork", r.Fork, r.Forked, ("fork",))
PARK = Method("run/park", r.Parking, m.Nothing, ("park",))
REVISE_GOAL = Method("goal/revise", r.Revision, m.Nothing, ("seam:goal",))


def _by_name(*methods: Method[Any, Any]) -> dict[str, Method[Any, Any]]:
    return {method.name: method for method in methods}


POINTS = _by_name(
    *(
        CONTEXT_CONTRIBUTOR,
        PROMPT_CONTRIBUTOR,
        NATIVE_STATE_CONTRIBUTOR,
        RUN_COMMAND_HANDLER,
        RUN_CONTROLLER,
        STEP_INTERCEPTOR,
        NATIVE_CONTEXT_CONTRIBUTOR,
        BEFORE_TOOL,
        TOOL_INTERCEPTOR,
        AFTER_TOOL,
        BATCH_INTERCEPTOR,
    ),
    *(STOP_INTERCEPTOR, RUN_OBSERVER, RUN_FINALIZER, RUN_CLOSER, RECALL, SUMMARISE),
)
HOOKS = _by_name(
    BEFORE_TOOL,
    AFTER_TOOL,
    RUN_START,
    RUN_END,
    TURN_START,
    TURN_END,
    MESSAGE_END,
    REQUEST,
    COMPACTION,
)
SERVICES = _by_name(
    *(SAVE_BLOB, READ_BLOB, READ_LOG, INVOKE_TOOL, START_TOOL, WAIT_FOR_TOOLS, CANCEL_TOOLS),
    *(CALL_MODEL, FORK, PARK, REVISE_GOAL),
)
