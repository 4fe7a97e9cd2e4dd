"""The lines of a run's log. The first is a `Header`."""

from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Struct

from supervisor.agent.values import ParkedQuestion
from supervisor.extproto.values import Message, Usage

VERSION = 1


class _Record(Struct, frozen=True, omit_defaults=True, tag=str.lower, tag_field="record"):
    pass


class Header(_Record, frozen=True):
    version: int
    workspace: str
    task: str


class Begin(_Record, frozen=True):
    """A run begins, the first or a resumed one, with what its host has configured."""

    time: float
    model: str
    definition: str = ""
    goal: str = ""


class System(_Record, frozen=True):
    """The whole system prompt from here on, and the part of it that was recalled."""

    text: str
    memories: str = ""


class Tools(_Record, frozen=True):
    tools: tuple[dict[str, Any], ...]


class Said(_Record, frozen=True):
    """`round` marks the task of a child."""

    message: Message
    round: int | None = None


class Request(_Record, frozen=True):
    """If extensions changed the view: its first `kept` messages stay, and `then` follows."""

    may_call: bool = True
    kept: int | None = None
    then: tuple[Message, ...] = ()


class Summary(_Record, frozen=True):
    """In the view, `message` stands for the history before number `upto`."""

    message: Message
    upto: int


class Aside(_Record, frozen=True):
    """A request to the model that is no turn."""

    source: str
    system: str
    messages: tuple[Message, ...]
    max_tokens: int


class Spent(_Record, frozen=True):
    usage: Usage
    model: str


class Start(_Record, frozen=True):
    """On disk before the tool hears of the call. `invocation` is unique in the log."""

    invocation: str
    tool: str


class Done(_Record, frozen=True):
    """The outcome "unknown" is written when the person lets a resume go on."""

    invocation: str
    outcome: Literal["ok", "error", "cancelled", "unknown"]


class Forked(_Record, frozen=True):
    """The call's work is a child's, which has a log of its own."""

    invocation: str


class Acted(_Record, frozen=True):
    """The call has also led to a nested call or a delegate, so it is never made again."""

    invocation: str


class Answered(_Record, frozen=True):
    """Results enter the history in the order of their calls, and `contexts` after them all."""

    message: Message
    contexts: tuple[Message, ...] = ()
    trace: dict[str, Any] | None = None


class Parked(_Record, frozen=True):
    """`child` is the invocation whose child asks."""

    question: ParkedQuestion | None
    child: str = ""


class Relayed(_Record, frozen=True):
    """The person's answer to the child of this invocation. None once the child is given it."""

    invocation: str
    answer: str | None


class Revised(_Record, frozen=True):
    goal: str
    reason: str
    plugin: str


class Saved(_Record, frozen=True):
    owner: str
    state: Any


class End(_Record, frozen=True):
    stop_reason: str
    failure: str = ""


Record: TypeAlias = (Header | Begin | System | Tools | Said | Request | Summary | Aside | Spent) | (
    Start | Done | Forked | Acted | Answered | Parked | Relayed | Revised | Saved | End
)

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Record).decode
