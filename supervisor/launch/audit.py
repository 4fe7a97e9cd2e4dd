"""Write the audit records of a plugin's launches, and of the connections that they are refused."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import trio

from supervisor.egress import Allowlist, Denial
from supervisor.egress.dialer import Dialer
from supervisor.launch.linux.listeners import EgressSpec
from supervisor.launch.process import Process
from supervisor.settings import Grants

# So that a plugin cannot push older records out of the audit log by asking for host after host.
HOSTS_A_MINUTE = 20


class LaunchAudit:
    """The audit records of one server, or of one plugin's commands.

    Keep it from launch to launch, since it also limits how many refusals are logged.

    record    Adds a record to the audit log. It takes the event's name, and facts as keywords.
    cli_name  The words that name the plugin to `plugsup grant`, quoted for a shell.
    announce  Tells the user of a refused connection.

    A `mask` hides the secrets in a host name, where a child may have put them.
    """

    def __init__(
        self, record: Callable[..., None], cli_name: str, announce: Callable[[str], None]
    ) -> None:
        self.record = record
        self._cli_name = cli_name
        self._announce = announce
        self._reported: set[tuple[str, int]] = set()
        self._minute_began = float("-inf")

    def record_launch(
        self, grants: Grants, workspace: str | None, process: Process | None, **more_grants: object
    ) -> None:
        """Record what a child was granted. A remote server has no `process`."""
        granted = {key: getattr(grants, key) for key in ("read", "write", "hosts", "network")}
        granted |= {"env": list(grants.env), **more_grants, "workspace": workspace}
        facts = {"pid": process.pid, "sandbox": process.tier} if process else {}
        self.record("launch", **facts, grants=granted)

    def egress(
        self, hosts: Sequence[str], environ: Mapping[str, str], mask: Callable[[str], str]
    ) -> EgressSpec:
        """A child's way to the granted `hosts`, on which every refusal is reported here."""
        allowlist = Allowlist(hosts)
        dialer = Dialer(allowlist, environ, partial(self._report_denial, mask=mask))
        return EgressSpec(dialer, allowlist.loopback)

    def record_denial(self, denial: Denial, mask: Callable[[str], str]) -> str:
        """Record a refused connection, and return a sentence about it for the user."""
        host, reason, grant = mask(denial.host), mask(denial.reason), None
        if denial.grants and host == denial.host:
            options = (f"--host {shlex.quote(entry)}" for entry in denial.grants)
            grant = " ".join(["plugsup grant", self._cli_name, *options])
        self.record("connection_refused", host=host, port=denial.port, reason=reason, grant=grant)
        return f"{host} port {denial.port}: {reason}" + (f". To allow it: {grant}" if grant else "")

    def _report_denial(self, denial: Denial, mask: Callable[[str], str]) -> None:
        """Record and announce each host once a minute, and at most HOSTS_A_MINUTE of them."""
        if (now := trio.current_time()) > self._minute_began + 60:
            self._reported, self._minute_began = set(), now
        if (denial.host, denial.port) in self._reported or len(self._reported) > HOSTS_A_MINUTE:
            return
        self._reported.add((denial.host, denial.port))
        if len(self._reported) <= HOSTS_A_MINUTE:
            self._announce(self.record_denial(denial, mask))
            return
        reason = f"over {HOSTS_A_MINUTE} hosts in a minute; the rest are not logged"
        self.record("connection_refused", host=None, port=None, reason=reason, grant=None)
        self._announce(reason)
