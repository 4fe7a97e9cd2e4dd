"""What the host says at each point, and what an extension may answer."""

from typing import Any, Literal, TypeAlias

from attrs import field, frozen

from supervisor.extproto.values import Json, Memory, Message, RunInfo, ToolCall, Trace, Usage

Phase: TypeAlias = Literal["restore", "external_input", "append", "rebase", "request"]


@frozen
class Nothing:
    pass


@frozen
class Hello:
    """`protocols` are the versions that the host speaks. `options` are the user's."""

    protocols: tuple[int, ...]
    plugin: str
    name: str
    powers: tuple[str, ...]
    options: dict[str, Any]


@frozen
class Welcome:
    protocol: int


@frozen
class Beginning:
    """`state` is the last that an earlier process handed over for this run."""

    info: RunInfo
    state: Any = None


@frozen
class Filter:
    """Which occasions of a point are wanted. `tools` and `exclude` take `*` wildcards."""

    tools: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()
    min_result_bytes: int = 0
    phases: tuple[Phase, ...] | None = None


@frozen
class Interest:
    """The answer to `begin_run`. Tools go by the extension's own names; null offers them all."""

    decline: bool = False
    wants: dict[str, Filter] = field(factory=dict)
    tools: tuple[str, ...] | None = None
    self_gated: tuple[str, ...] = ()
    bookkeeping: tuple[str, ...] = ()
    parallel: tuple[str, ...] = ()


@frozen
class Handover:
    state: Any = None


@frozen
class Values:
    """They reach every tool, as `_meta["dev.plugsup/context"]`."""

    values: dict[str, Any] = field(factory=dict)


@frozen
class Goal:
    goal: str = ""


@frozen
class Text:
    text: str = ""


@frozen
class Saving:
    phase: Literal["restore", "save"]
    saved: Any = None


@frozen
class Saved:
    saved: Any = None


@frozen
class Command:
    command: Any = None


@frozen
class CommandReply:
    reply: Any = None


@frozen
class Step:
    """`usage` includes that of child runs."""

    turn: int
    bookkeeping_turns: int = 0
    model: str = ""
    usage: Usage = field(factory=Usage)


@frozen
class Stop:
    stop_reason: str = ""


@frozen
class Contexts:
    additional_contexts: tuple[str, ...] = ()


@frozen
class View:
    messages: tuple[Message, ...] = ()


@frozen
class NewView:
    """For this request alone: other `messages`, and texts to `append` after them."""

    messages: tuple[Message, ...] | None = None
    append: tuple[str, ...] = ()


@frozen
class Verdict:
    """`deny` refuses the call, with this reason."""

    deny: str | None = None


@frozen
class Executed:
    """`result` is the MCP tool result, with its secrets masked."""

    call: ToolCall
    result: Json
    is_error: bool = False


@frozen
class Interception:
    """`result` is a text to take the place of the whole result."""

    result: str | None = None
    meta: dict[str, Any] = field(factory=dict)
    result_ref: str = ""
    additional_contexts: tuple[str, ...] = ()
    terminate: bool = False


@frozen
class Batch:
    calls: tuple[Trace, ...]


@frozen
class Finish:
    """`attempt` is how often this extension has reopened the run."""

    final: str
    turns: int
    tools: tuple[Trace, ...] = ()
    attempt: int = 0


@frozen
class Reopening:
    """`inject` continues the run with these messages. `note` is for the person."""

    inject: tuple[str, ...] = ()
    note: str = ""
    stop_reason: str = ""


@frozen
class Observation:
    phase: Phase
    turn: int
    messages: tuple[Message, ...] = ()


@frozen
class Outcome:
    """`failure` is empty unless the run failed."""

    final: str
    stop_reason: str
    failure: str = ""
    turns: int = 0
    usage: Usage = field(factory=Usage)


@frozen
class Objection:
    error: str = ""


@frozen
class Recall:
    task: str
    limit: int = 8


@frozen
class Memories:
    entries: tuple[Memory, ...] = ()
