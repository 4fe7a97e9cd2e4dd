"""Something that the sandbox refused a child, with the command that would allow it."""

from typing import Literal, TypeAlias

from msgspec import Struct

from supervisor.launch.audit import RefusedConnection

AccessKind: TypeAlias = Literal["read", "write", "host", "unix"]

_VERBS = {"read": "read", "write": "write", "host": "connect to", "unix": "connect to the socket"}


class RefusedAccess(Struct, frozen=True):
    """One line of `plugsup why`. Its texts are printable, and hold no secret.

    grant       The command that would allow it. None if no grant can, and `note` then says why.
    note        What else the user should know before deciding.
    credential  The grant would hand over credentials, or control of the user's account.
    private     It tells of the host more than a client or a plugin may learn.
    named       The server's error names it, which makes it a likely cause.
    """

    kind: AccessKind
    target: str
    grant: str | None
    note: str = ""
    credential: bool = False
    private: bool = False
    named: bool = False

    @classmethod
    def of_connection(cls, refused: RefusedConnection, error: str) -> "RefusedAccess":
        return cls(
            kind="host",
            target=refused.target,
            grant=refused.grant,
            note=refused.reason if refused.confidential or not refused.grant else "",
            private=refused.confidential,
            named=refused.host in error,
        )

    @property
    def action(self) -> str:
        return f"{_VERBS[self.kind]} {self.target}"

    def __str__(self) -> str:
        """A sentence that ends with the command, so that nothing is copied along with that."""
        text = f"it may not {self.action}" + (f" ({self.note})" if self.note else "")
        return f"{text}. The user can allow it: {self.grant}" if self.grant else f"{text}."

    def to_json(self) -> dict[str, object]:
        keys = "kind", "target", "grant", "note", "credential"
        return {key: getattr(self, key) for key in keys}
