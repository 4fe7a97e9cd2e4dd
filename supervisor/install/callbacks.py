"""The person at the command, as this package reaches them."""

from collections.abc import Callable, Sequence

from attrs import frozen

from supervisor.packages.preparing import PrepareOutcome


@frozen
class UserCallbacks:
    # A line of progress.
    tell: Callable[[str], None]
    # Whether a plugin's install scripts or builds may run, with the network or without.
    allows: Callable[[str, Sequence[str], bool], bool]
    # What came of preparing one server, and the words that name its plugin to a command.
    report: Callable[[PrepareOutcome, str], None]
    # Takes the config, an event, a plugin's root and more facts, for the audit log.
    record: Callable[..., None]
