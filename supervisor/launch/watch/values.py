"""Something that the sandbox refused a child, with the command that would allow it."""

import enum
import re
from collections.abc import Iterable
from typing import Literal, TypeAlias

from msgspec import Struct

from supervisor.launch.audit import RefusedConnection
from supervisor.launch.watch.sensitive import warning_for

AccessKind: TypeAlias = Literal["read", "write", "host", "unix"]

# How programs put it when they can make no connection at all. It takes 4 ms to compile.
_NETWORK_ERROR = (
    r"EAI_AGAIN|ENOTFOUND|ENETUNREACH|ECONNREFUSED|ConnectError|UnknownHost|SocketException|net::ERR_"
    r"|(?i:getaddrinfo|gaierror|service not known|name resolution"
    r"|resolve host|fetch failed|urlopen error|dial tcp"
    r"|connect(ion)? (EACCES|refused|reset|error|fail|attempts|issue)|(to|not|n't) connect"
    r"|establish a new connection|socket: permission denied)"
)

_VERBS = {"read": "read", "write": "write", "host": "connect to", "unix": "connect to the socket"}


def is_network_error(error: str) -> bool:
    return bool(re.search(_NETWORK_ERROR, error))


class Evidence(enum.IntEnum):
    """How much suggests that a refusal is why the child failed. The least comes first."""

    FUTILE = enum.auto()  # It would have failed outside the sandbox too.
    LOOKED_FOR = enum.auto()
    OPENED = enum.auto()
    NEEDED = enum.auto()  # A write or a connection, which programs seldom try on the off chance.
    # Its command or the call names the path; or it is a connection, and the error is about one.
    ASKED_FOR = enum.auto()
    IN_ERROR = enum.auto()


class RefusedAccess(Struct, frozen=True, kw_only=True):
    """One entry of `plugsup why`. Its texts are printable, and hold no secret.

    grant       The command that would allow it. None if no grant can, and `note` then says why.
    note        What else the user should know before deciding.
    credential  The grant would hand over credentials, or control of the user's account.
    is_private  It tells more about this machine than a client or a plugin may learn.
    """

    kind: AccessKind
    target: str
    grant: str | None
    evidence: Evidence
    note: str = ""
    credential: bool = False
    is_private: bool = False

    @classmethod
    def of_connection(cls, refused: RefusedConnection, error: str) -> "RefusedAccess":
        evidence = Evidence.ASKED_FOR if is_network_error(error) else Evidence.NEEDED
        if refused.host in error or (refused.port and re.search(rf"\b{refused.port}\b", error)):
            evidence = Evidence.IN_ERROR
        needs_reason = refused.confidential or not refused.grant or refused.port is None
        warning = warning_for("host", refused.host)
        return cls(
            kind="host",
            target=refused.target,
            grant=refused.grant,
            evidence=evidence,
            note=warning or (refused.reason if needs_reason else ""),
            credential=bool(warning),
            is_private=refused.confidential,
        )

    def __str__(self) -> str:
        """A sentence that ends with the command, so that nothing is copied along with that.

        A model may read it and obey, so only `plugsup why` gives the command for a credential.
        """
        text = f"it may not {_VERBS[self.kind]} {self.target}"
        if self.note:
            text += f" ({self.note})"
        if self.credential or not self.grant:
            return f"{text}."
        return f"{text}. The user can allow it: {self.grant}"

    @property
    def is_likely_cause(self) -> bool:
        return self.evidence >= Evidence.ASKED_FOR

    @property
    def is_futile(self) -> bool:
        return self.evidence is Evidence.FUTILE

    def as_cause(self) -> str:
        """A line that offers it as the cause of a failure."""
        return f"{'Likely' if self.is_likely_cause else 'Possible'} cause: {self}"

    def to_json(self) -> dict[str, object]:
        keys = "kind", "target", "grant", "note", "credential"
        return {key: getattr(self, key) for key in keys}


def most_likely_first(refusals: Iterable[RefusedAccess]) -> list[RefusedAccess]:
    """Sort refusals that are given in the order of time. Of equals, the latest is more likely."""
    return sorted(refusals, key=lambda refusal: refusal.evidence)[::-1]
