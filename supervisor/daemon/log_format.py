"""An event as one line. It is apart so that `plugsup logs` need not load the kernel."""

from supervisor.text import printable

_VERBS = {"output": "says", "diagnostic": "", "notice": ""}


def format_log_line(kind: str, plugin: str, name: str, message: str) -> str:
    who = "/".join(filter(None, (plugin, name[:80])))
    return printable(": ".join(filter(None, (who, _VERBS.get(kind, kind), message))), 4000)
