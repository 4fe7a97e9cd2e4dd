"""Make a command's change take effect in whatever plugsup is running, and say what it did."""

from collections.abc import Iterable
from typing import Any

from supervisor.cli.terminal import say, warn
from supervisor.connect.address import DaemonError, NoDaemonError, ask, default_socket

RELOAD_SECONDS = 30
_EFFECTS = {"added": "now serves", "changed": "has reloaded", "removed": "no longer serves"}


def take_effect(
    *, secrets: Iterable[str] = (), renewed: Iterable[str] = (), as_json: bool = False
) -> dict[str, Any] | None:
    """Have the daemon reload now. Every command calls this once it has saved its change.

    A reload sees what has changed in the config and in plugins' files. It must be told the names of
    the `secrets` that were set or removed, and the folders of the plugins that are to be `renewed`,
    as after a login. A `plugsup serve` finds the change by itself, a moment later.

    Returns None if no daemon runs, and otherwise its "changes" by plugin and any "error". The
    command has not failed either way, since its change is saved.
    """
    from supervisor.layout import HostPaths
    from supervisor.store.changes import record_change
    from supervisor.store.installed import real_state_path

    state = real_state_path()
    try:
        record_change(state, secrets, map(HostPaths(state).identity, renewed))
    except OSError as error:
        warn(f"a running plugsup may miss this change until you restart it: {error}")
    try:
        # Never the system service, which has a config of its own.
        changes = ask(default_socket(), "reload", RELOAD_SECONDS)["changes"]
    except NoDaemonError:
        return None
    except DaemonError as error:
        warn(f"the change is saved, but is NOT in effect until `plugsup reload` works: {error}")
        return {"changes": {}, "error": str(error)}
    say(_describe(changes), err=as_json)
    return {"changes": changes, "error": None}


def _describe(changes: dict[str, str]) -> str:
    effects = []
    for kind, effect in _EFFECTS.items():
        if names := [name for name, how in changes.items() if how == kind]:
            effects.append(f"{effect} {', '.join(names)}")
    if not effects:
        return "The running daemon is up to date, and had no plugin to reload."
    return f"In effect: the running daemon {', and '.join(effects)}."
