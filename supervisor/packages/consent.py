"""What the user allows of packages' own code while they are prepared."""

from collections.abc import Callable, Sequence

from attrs import frozen


@frozen
class ScriptConsent:
    # Whether these install scripts or builds may run. It may ask, and block.
    allows: Callable[[Sequence[str]], bool]
    # Whether they, and a first start, have the network.
    online: bool = False
    first_start: bool = False
