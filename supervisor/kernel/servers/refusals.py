"""Tell the user of a child's refused connections, and of the command that would allow each."""

import shlex
from collections.abc import Callable

import trio

from supervisor.egress import Denial
from supervisor.kernel.secrets.masking import Mask

# So that a plugin cannot flush the audit log by knocking on doors.
HOSTS_A_MINUTE = 20


class RefusalLog:
    def __init__(
        self, handle: str, audit: Callable[..., None], announce: Callable[[str], None]
    ) -> None:
        self._handle = handle
        self._audit = audit
        self._announce = announce
        self._told: set[tuple[str, int]] = set()
        self._since = float("-inf")

    def report(self, denial: Denial, mask: Mask) -> None:
        """Each host once a minute, and no more than so many of them."""
        if (now := trio.current_time()) > self._since + 60:
            self._told, self._since = set(), now
        if (denial.host, denial.port) in self._told or len(self._told) > HOSTS_A_MINUTE:
            return
        self._told.add((denial.host, denial.port))
        if len(self._told) <= HOSTS_A_MINUTE:
            self._announce(self.record(denial, mask))
            return
        reason = f"over {HOSTS_A_MINUTE} hosts in a minute; the rest are not logged"
        self._audit("connection_refused", host=None, port=None, reason=reason, grant=None)
        self._announce(reason)

    def record(self, denial: Denial, mask: Mask) -> str:
        """Put it in the audit log, and return it as a sentence."""
        host, reason, grant = mask.host(denial.host), mask.host(denial.reason), None
        if denial.grants and host == denial.host:
            options = (f"--host {shlex.quote(each)}" for each in denial.grants)
            grant = " ".join(["plugsup grant", self._handle, *options])
        self._audit("connection_refused", host=host, port=denial.port, reason=reason, grant=grant)
        return f"{host} port {denial.port}: {reason}" + (f". To allow it: {grant}" if grant else "")
