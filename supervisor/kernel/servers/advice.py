"""The lines that plugsup adds to an error when the sandbox may be its cause.

The user's own terminal and log may be told anything. A caller is told less, since it may be a model
that a plugin steers, and since a refused path is one that exists. It hears of one path after a
failed start, never of a credential's, and of none after a failed call. Whether something was held
back does not show either.
"""

import re
import shlex

import msgspec
from attrs import evolve
from msgspec import Raw
from msgspec.structs import replace

from supervisor.ipc import Error, parse
from supervisor.kernel.model.calls import Call, ToolResult, text_block
from supervisor.kernel.servers.spec import ServerSpec
from supervisor.launch.watch.values import NETWORK_ERROR, RefusedAccess

MAX_CONNECTIONS = 3
MAX_RESULT_BYTES = 256 * 1024
MAX_ERROR = 8000
MAX_QUOTED_ARGUMENTS = 1000

_FILE_ERROR = re.compile(
    r"\b(ENOENT|EROFS|EACCES|SQLITE_CANTOPEN)\b|NoSuchPath|FileNotFound|: (command )?not found"
    r"|(?i:no such file|read-only file system|permission denied|unable to open database"
    r"|readonly database|cannot find module|not a (valid )?git repo"
    r"|(file|path|directory|folder|executable|/\S{1,300})"
    r" (was |is )?(not found|does(n't| not) exist))"
)


def why_command(spec: ServerSpec, workspace: str | None) -> str:
    """The command that starts this server as it was started now, but under watch."""
    words = ["plugsup why", spec.config.cli_name]
    if spec.settings.sandbox == "landlock":
        words.append("--sandbox landlock")
    if spec.settings.includes_workspace and workspace:
        words.append(f"--workspace {shlex.quote(workspace)}")
    return " ".join(words)


def cause_for_caller(cause: RefusedAccess | None, call: Call, why: str) -> str:
    """The line for a failed start. A call with a `chain` is a plugin's own."""
    if cause and not cause.is_private and (cause.kind == "host" or not call.chain):
        return cause.as_cause()
    return f"To see whether the sandbox is the cause: {why}"


def advice_on_call(
    spec: ServerSpec, call: Call, error: str, connections: list[RefusedAccess], why: str | None
) -> list[str]:
    """The lines for a call that failed with `error`. Without `why`, it can't be repeated."""
    lines = []
    for refused in connections[:MAX_CONNECTIONS]:
        if refused.is_private:
            refused = replace(refused, grant=None, note="plugsup's log says why")
        if not (refused.grant and refused.grant in error):
            lines.append(f"plugsup: refused during this call: {refused}")
    settings = spec.settings
    if spec.is_remote or spec.extension or settings.is_unconfined or not why:
        return lines
    # The landlock tier refuses sockets without our knowing.
    is_cut_off = settings.network == "none" and not connections and NETWORK_ERROR.search(error)
    if _FILE_ERROR.search(error) or is_cut_off:
        lines.append(_pointer_to(why, call))
    return lines


def _pointer_to(why: str, call: Call) -> str:
    command = f"{why} {shlex.quote(call.tool)}"
    text = "plugsup: the sandbox may be the cause. This repeats the call, and lists what is refused"
    arguments = bytes(call.arguments)
    if len(arguments) <= MAX_QUOTED_ARGUMENTS:
        compact = msgspec.json.format(arguments or b"{}", indent=0).decode(errors="replace")
        if compact.isprintable():
            return f"{text}: {command} {shlex.quote(compact)}"
    return f"{text}, if you add the call's arguments as JSON: {command}"


def with_lines(result: ToolResult, lines: list[str]) -> ToolResult:
    """The result with one more text block. One that is malformed or large stays as it is."""
    if not lines or len(result.raw) > MAX_RESULT_BYTES:
        return result
    members = parse(result.raw, dict[str, Raw])
    if isinstance(members, Error):
        return result
    content = parse(members.get("content", Raw(b"[]")), list[Raw])
    if isinstance(content, Error):
        return result
    block = text_block("\n".join(lines))
    raw = Raw(msgspec.json.encode({**members, "content": [*content, block]}))
    error = result.error
    if error:  # A client that gets the JSON-RPC error does not see the result.
        error = replace(error, message=f"{error.message}\n{block['text']}")
    return evolve(result, raw=raw, error=error)
