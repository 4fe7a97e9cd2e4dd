"""How much a plugin may make the loader read, keep and compute."""

import attrs
from msgspec import Struct

KIB = 1024
MIB = 1024 * KIB


@attrs.frozen(kw_only=True)
class LoadLimits:
    """The bounds of one load.

    Links let a tiny plugin present one costly file thousands of times, so skills and flows are
    bounded in total (`all_...`) as well as one by one.
    """

    file_bytes: int = MIB
    resource_bytes: int = 16 * MIB
    nesting: int = 200
    folder_entries: int = 10_000
    skills: int = 2000
    servers: int = 256
    extensions: int = 64
    flows: int = 256
    frontmatter_size: int = 64 * KIB
    all_frontmatter_size: int = 8 * MIB
    all_skill_bytes: int = 64 * MIB
    all_flow_bytes: int = 4 * MIB
    flow_steps: int = 500_000
    all_flow_steps: int = 2_000_000
    diagnostics: int = 500
    message_length: int = 600


class OverBudget(Exception):
    """Unwinds a computation that used up its `WorkBudget`; whoever made the budget catches it."""


class WorkBudget(Struct):
    """Work that may still be done. It is counted, not timed, so a verdict is the same anywhere."""

    left: int
    shared: "WorkBudget | None" = None

    def spend(self, amount: int) -> None:
        if amount > self.left:
            self.left = 0
            raise OverBudget
        self.left -= amount
        if self.shared is not None:
            self.shared.spend(amount)
