"""What a host sees of a run."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from attrs import field, frozen

from supervisor.extproto.values import Message, Option, Trace, Usage

# The source of what the loop itself tells the model or the person.
LOOP_SOURCE = "plugsup"

COMPLETED, CONTROLLED, TERMINATED = "completed", "controlled", "terminated"
PARKED, INTERRUPTED, UNKNOWN, FAILED = "parked", "interrupted", "unknown_outcome", "failed"
# After one of these the work is taken up where it stood.
UNFINISHED = PARKED, INTERRUPTED, UNKNOWN, FAILED, CONTROLLED

AgentEventKind: TypeAlias = Literal[
    "start", "turn", "text", "retract", "call", "result", "note", "end"
]


class RunError(Exception):
    """Ends a run, and becomes its result. The text has the remedy."""

    def __init__(self, failure: str, stop_reason: str = FAILED) -> None:
        super().__init__(failure)
        self.stop_reason = stop_reason


@frozen
class ParkedQuestion:
    question: str
    options: tuple[Option, ...] = ()
    multi: bool = False


@frozen
class AgentEvent:
    """`source` is a tool, a plugin or a model. `depth` and `usage` are its run's, maybe a child."""

    kind: AgentEventKind
    text: str = ""
    source: str = ""
    call: str = ""
    is_error: bool = False
    depth: int = 0
    usage: Usage = field(factory=Usage)


@frozen
class Result:
    """`id` is empty if the log is not on disk. `messages` is the whole history."""

    id: str
    stop_reason: str
    final: str = ""
    failure: str = ""
    question: ParkedQuestion | None = None
    replies: Mapping[str, Any] = field(factory=dict)
    notes: tuple[tuple[str, str], ...] = ()
    goal: str = ""
    turns: int = 0
    usage: Usage = field(factory=Usage)
    traces: tuple[Trace, ...] = field(default=(), repr=False)
    messages: tuple[Message, ...] = field(default=(), repr=False)
    # What a resume needs of a log that is not on disk.
    _lines: tuple[bytes, ...] = field(default=(), repr=False)
