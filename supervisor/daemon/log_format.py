"""Word an event as one printable line. Kept apart so that `plugsup logs` loads no kernel."""

from supervisor.text import printable

_VERBS = {"output": "says", "diagnostic": "", "notice": ""}


def format_log_line(kind: str, plugin: str, name: str, message: str) -> str:
    source = "/".join(filter(None, (plugin, name[:80])))
    return printable(": ".join(filter(None, (source, _VERBS.get(kind, kind), message))), 4000)
