"""Add the `plugsup set` command to an error that names a setting as its cause.

The packages that make these errors don't know by which name the user calls the plugin.
"""

import re

from supervisor.kernel.servers.spec import ServerSpec
from supervisor.quota import format_size

_NAMED_SETTING = re.compile(
    r"\((?P<timeout>start_timeout|call_timeout|max_call_time)\)"
    r"|\b(?:over|at) (?P<limit>memory|processes|disk|temp) = "
    r'|\b(?P<switch>sandbox = "none"|network = "host")'
)


def with_set_command(error: str, spec: ServerSpec) -> str:
    """The error, with the command at the end of its first line. Later lines are the server's."""
    ours, newline, rest = error.partition("\n")
    if not (match := _NAMED_SETTING.search(ours)):
        return error
    settings = spec.settings
    if match["switch"]:
        words = match["switch"].replace(" = ", "=").replace('"', "")
    elif (key := match["timeout"] or match["limit"]) in ("memory", "disk", "temp"):
        words = f"{key}={format_size(2 * getattr(settings, key))}"
    elif key == "call_timeout" or (
        key == "max_call_time" and spec.call_timeout >= settings.max_call_time
    ):
        words = f"call_timeout={2 * spec.call_timeout:g}"  # The ceiling is the higher one.
    else:
        words = f"{key}={2 * getattr(settings, key):g}"
    command = f"plugsup set {spec.config.cli_name} {words}"
    return f"{ours.removesuffix('.')}. The user can change that: {command}{newline}{rest}"
