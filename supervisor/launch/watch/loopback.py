"""Tell a loopback port that a child needs from one that it only fell back on.

A program that can't read its settings tries a default address, as kubectl tries localhost:8080.
Its error then names that port, though the cause is the refused file.
"""

import re
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from supervisor.launch.watch.values import Evidence, RefusedAccess

_TARGET = re.compile(r"(?:localhost|127\.0\.0\.1|\[?::1\]?):(\d+)")
_SOCKET_TABLES = "/proc/net/tcp", "/proc/net/tcp6"
_LISTENING = re.compile(r"^ *\d+: \w+:(\w{4}) \w+:\w+ 0A ", re.MULTILINE)


def is_unnamed_port(refused: RefusedAccess, given: Iterable[str]) -> bool:
    """Whether it is a loopback port that none of the texts `given` to the child has."""
    found = _TARGET.fullmatch(refused.target)
    if not found or refused.kind != "host":
        return False
    return not any(re.search(rf"\b{found[1]}\b", text) for text in given)


def demote_if_closed(refused: RefusedAccess) -> RefusedAccess:
    """Rank a loopback port last if nothing listens on it. Only the user may learn that."""
    found = _TARGET.fullmatch(refused.target)
    if not found or _may_be_listening(int(found[1])):
        return refused
    note = "nothing listens on that port. It may be a default, tried for want of a settings file"
    return replace(refused, evidence=Evidence.FUTILE, note=note)


def _may_be_listening(port: int) -> bool:
    """Whether something on this host listens on the port. True if Linux does not say."""
    tables = []
    for path in _SOCKET_TABLES:
        with suppress(OSError), open(path) as file:
            tables.append(file.read())
    return not tables or f"{port:04X}" in _LISTENING.findall("".join(tables))
