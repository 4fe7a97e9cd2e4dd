"""The user's consent to running packages' own code while they are prepared."""

from collections.abc import Callable, Sequence

from msgspec import Struct


class ScriptConsent(Struct, frozen=True):
    """What the packages' own code may do.

    allows       Whether these install scripts or builds may run. It may ask the user, and block.
    online       Whether scripts, builds and a first start have the network.
    first_start  Whether each program is started once, for what it downloads then.
    """

    allows: Callable[[Sequence[str]], bool]
    online: bool = False
    first_start: bool = False

    @property
    def network_note(self) -> str:
        return "with the network" if self.online else "without the network"

    @property
    def failure_hint(self) -> str:
        return "" if self.online else " (it had no network; --script-network gives it)"
