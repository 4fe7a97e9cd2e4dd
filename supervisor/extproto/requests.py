"""The parameters that an extension sends to each service, and the results that the host returns."""

from typing import Any, Literal

from attrs import field, frozen

from supervisor.extproto.values import Json, Message, Option, Usage

MAX_TICKETS = 1000


@frozen
class Blob:
    """The parameters of `blobs/save`: a text for the host to keep until the run ends."""

    text: str


@frozen
class Stored:
    """The result of `blobs/save`: the `locator` to read the blob by, and its size in bytes."""

    locator: str
    size: int


@frozen
class BlobRange:
    """The parameters of `blobs/read`. `offset` and `limit` are in bytes."""

    locator: str
    offset: int = 0
    limit: int = 8192


@frozen
class BlobPage:
    """The result of `blobs/read`: the bytes from `start` up to `end`, of `size` in all.

    Both ends are moved so that no character is cut.
    """

    text: str
    start: int
    end: int
    size: int


@frozen
class LogRange:
    """The parameters of `log/read`, in messages. A negative `offset` counts from the end."""

    offset: int = 0
    limit: int = 1000


@frozen
class LogPage:
    """The result of `log/read`: the run's messages from number `start` on, of `total` in all.

    Compacted messages are included. A page may have fewer messages than were asked for.
    """

    messages: tuple[Message, ...]
    start: int
    total: int


@frozen
class Invocation:
    """The parameters of `tools/invoke` and `tools/start`: the tool call to make."""

    tool: str
    arguments: dict[str, Any] = field(factory=dict)


@frozen
class Errand:
    """The status of a nested call, which is a tool call that an extension makes.

    `ticket` identifies the call. `result` is its MCP tool result, once it is done.
    """

    ticket: str
    state: Literal["running", "done", "cancelled", "unknown"]
    result: Json | None = None


def _limit_tickets(tickets: tuple[str, ...]) -> tuple[str, ...]:
    """Drop the tickets past MAX_TICKETS, which is more than the host can know of at once.

    Otherwise they would be held in memory for as long as a wait takes.
    """
    return tickets[:MAX_TICKETS]


@frozen
class Tickets:
    """The parameters of `tools/wait` and `tools/cancel`: the nested calls that are meant.

    A wait ends when one of the calls has ended, or after `seconds`.
    """

    tickets: tuple[str, ...] = field(converter=_limit_tickets)
    seconds: float = 0


@frozen
class Errands:
    """The result of `tools/wait` and `tools/cancel`: the status of each nested call."""

    errands: tuple[Errand, ...]


@frozen
class Prompt:
    """The parameters of `model/call`: a request to the run's model, which is offered no tools."""

    messages: tuple[Message, ...]
    system: str = ""
    max_tokens: int = 2048


@frozen
class Completion:
    """The result of `model/call`: the model's answer, and the tokens that it took."""

    text: str
    usage: Usage


@frozen
class Fork:
    """The parameters of `agent/fork`, which starts a child agent on a `task`.

    The child works for the tool call `call`, and ends with it. `agent` names one of the run's
    `delegates`. Another fork for the same call, with a higher `round`, continues the same child.
    """

    call: str
    task: str
    agent: str = ""
    round: int = 0


@frozen
class Forked:
    """The result of `agent/fork`: the child agent's final answer, and why it stopped."""

    final: str
    stop_reason: str
    failure: str = ""


@frozen
class Parking:
    """The parameters of `run/park`, which pauses the run until the user answers `question`.

    `call` is the tool call that asks. With `multi`, the user may choose several `options`.
    """

    call: str
    question: str
    options: tuple[Option, ...] = ()
    multi: bool = False


@frozen
class Revision:
    """The parameters of `goal/revise`: the run's new goal."""

    goal: str
    reason: str = ""
