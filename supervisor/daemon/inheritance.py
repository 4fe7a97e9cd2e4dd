"""Find what an agent would have given a daemon that this one, started by another agent, lacks.

A daemon on demand inherits its variables and its sandbox from whichever agent came first.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from supervisor.connect.environment import NETWORK_VARIABLES, daemon_variables
from supervisor.kernel import ConfiguredPlugin
from supervisor.store import SecretError, SecretStore, state_path
from supervisor.store.desired_state import secrets_used

_REMEDY = "close the other agents and reconnect this one"


def find_difference(
    pid: int, workspace: str | None, plugins: Iterable[ConfiguredPlugin]
) -> str | None:
    """How the bridge with this pid differs from us, with the remedy, if it does. This blocks."""
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            pairs = [entry.partition("=") for entry in os.fsdecode(file.read()).split("\0")]
        is_sandboxed = os.readlink(f"/proc/{pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt")
    except OSError:  # Linux lets no process look out of its sandbox.
        cause = "the daemon seems to run in another agent's sandbox, which limits its plugins too"
        return f"{cause}. To start it afresh, {_REMEDY}"
    if is_sandboxed:  # Its variables are for that sandbox.
        return None
    theirs = daemon_variables({name: value for name, _, value in pairs}, workspace)
    secrets = {name for each in plugins for name in secrets_used(each.plugin, each.settings)}
    with suppress(SecretError):
        secrets -= SecretStore(state_path(), {}).locations().keys()
    names = [*NETWORK_VARIABLES, *sorted(secrets & theirs.keys())]
    differing = [name for name in names if theirs.get(name, "") != os.environ.get(name, "")]
    if not differing:
        return None
    cause = f"the daemon does not have this agent's {', '.join(differing)}: another started it"
    store = " Store a secret with `plugsup secret set`." if secrets.intersection(differing) else ""
    return f"{cause}.{store} To use this agent's, {_REMEDY}"
