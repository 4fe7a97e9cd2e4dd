"""What the steps of an import hand to each other."""

import re
from typing import Literal

from attrs import field, frozen

from supervisor.bundle.limits import OverBudget, WorkBudget
from supervisor.settings import ToolRules

# Stands in a text for a secret: `moved` into the store by us, `asked` of the user, or `shared`,
# which is one that the user already has. No input can forge it, since none may hold a NUL.
HOLE = re.compile("\0(moved|asked|shared):([^\0]*)\0")


def hole(kind: Literal["moved", "asked", "shared"], key: str) -> str:
    return f"\0{kind}:{key}\0"


class CannotImportError(Exception):
    """A file or a server that is left as it is. The message says why."""


def charge_text(text: str, budget: WorkBudget) -> str:
    """What a reference brings in. A small file could otherwise repeat a long value without end."""
    try:
        budget.spend(len(text))
    except OverBudget:
        raise CannotImportError("its references and envFile bring in too much text") from None
    return text


@frozen
class BareServer:
    """One server, in no client's dialect. It has `argv` or a `url`."""

    name: str
    argv: tuple[str, ...] = field(default=(), repr=False)
    url: str = field(default="", repr=False)
    # None leaves it to the URL.
    sse: bool | None = None
    env: dict[str, str] = field(factory=dict, repr=False)
    headers: dict[str, str] = field(factory=dict, repr=False)
    # The variables and headers that were made from a secret, whatever they look like.
    confidential: tuple[str, ...] = ()
    cwd: str | None = None
    # Where its client would have started it, if that is known.
    project: str | None = None
    # Whether someone else may have written it.
    foreign: bool = False
    tools: ToolRules = field(factory=ToolRules)
    timeouts: dict[str, float] = field(factory=dict)
    notes: tuple[str, ...] = ()
