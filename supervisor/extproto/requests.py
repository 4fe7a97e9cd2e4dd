"""What an extension may ask of the host, and what it is told."""

from typing import Any, Literal

from attrs import field, frozen

from supervisor.extproto.values import Json, Message, Option, Usage

# More than can be known at once. The rest would be held for as long as a wait takes.
MAX_TICKETS = 1000


@frozen
class Blob:
    text: str


@frozen
class Stored:
    locator: str
    size: int


@frozen
class BlobRange:
    locator: str
    offset: int = 0
    limit: int = 8192


@frozen
class BlobPage:
    """The bytes from `start` up to `end`, which are moved so as to cut no character."""

    text: str
    start: int
    end: int
    size: int


@frozen
class LogRange:
    """A negative `offset` counts from the end."""

    offset: int = 0
    limit: int = 1000


@frozen
class LogPage:
    """The messages from number `start` on, compacted ones included. It may stop short."""

    messages: tuple[Message, ...]
    start: int
    total: int


@frozen
class Invocation:
    tool: str
    arguments: dict[str, Any] = field(factory=dict)


@frozen
class Errand:
    """A nested call. `result` is its MCP tool result, once it is done."""

    ticket: str
    state: Literal["running", "done", "cancelled", "unknown"]
    result: Json | None = None


def _first_few(tickets: tuple[str, ...]) -> tuple[str, ...]:
    return tickets[:MAX_TICKETS]


@frozen
class Tickets:
    """Wait until one of them has ended, for `seconds` at most."""

    tickets: tuple[str, ...] = field(converter=_first_few)
    seconds: float = 0


@frozen
class Errands:
    errands: tuple[Errand, ...]


@frozen
class Prompt:
    """For the run's model, with no tools."""

    messages: tuple[Message, ...]
    system: str = ""
    max_tokens: int = 2048


@frozen
class Completion:
    text: str
    usage: Usage


@frozen
class Fork:
    """`call` is the tool call that it serves, and ends with. `agent` names a delegate.

    A second fork for one call, with a higher `round`, goes on with the same child.
    """

    call: str
    task: str
    agent: str = ""
    round: int = 0


@frozen
class Forked:
    final: str
    stop_reason: str
    failure: str = ""


@frozen
class Parking:
    """`call` is the tool call that asks."""

    call: str
    question: str
    options: tuple[Option, ...] = ()
    multi: bool = False


@frozen
class Revision:
    goal: str
    reason: str = ""
