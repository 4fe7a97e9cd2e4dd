"""An entry that names a program to launch: a stdio server or an executable extension."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any

import attrs

from supervisor.bundle.credentials import RESERVED_NAMES, has_unexpanded_reference, is_credential
from supervisor.bundle.diagnostics import ESCAPE_RULE, InvalidEntry, quote
from supervisor.bundle.documents import is_encodable
from supervisor.bundle.variables import DeclaredVariables

_FIELDS = ("command", "args", "env", "cwd")
_CWD_ANCHORS = ("${PLUGIN_ROOT}", "${PLUGIN_DATA}")


@attrs.frozen
class StdioServer:
    """Placeholders are not expanded, and symlinks in `command` and `cwd` are not yet checked."""

    name: str
    command: str
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    cwd: str | None = None
    variables: DeclaredVariables | None = None


def parse_stdio(name: str, entry: dict[str, Any]) -> StdioServer | InvalidEntry:
    """Judge an entry whose `type`, if its file has one, is already taken out."""
    server = parse_program(name, entry)
    return server if isinstance(server, InvalidEntry) else _env_fault(server.env) or server


def parse_program(name: str, entry: dict[str, Any]) -> StdioServer | InvalidEntry:
    """Judge only whether it can be launched, and stays contained."""
    if fault := _shape_fault(entry):
        return fault
    server = StdioServer(
        name, entry["command"], tuple(entry.get("args", ())), entry.get("env", {}), entry.get("cwd")
    )
    return _text_fault(server) or _command_fault(server.command) or _cwd_fault(server.cwd) or server


def standard_command(command: str) -> str:
    """A command as the vendors allow it, in the standard's spelling if it has one."""
    folder, slash, program = command.rpartition("/")
    if command.startswith("${PLUGIN_ROOT}/"):
        return "." + command.removeprefix("${PLUGIN_ROOT}")
    if folder in ("/bin", "/usr/bin", "/usr/local/bin"):
        return program
    return f"./{command}" if slash and not command.startswith(("/", "./", "$", "~")) else command


def unexpanded_variables(server: StdioServer) -> list[str]:
    """The `env` names whose values expect an expansion that the format doesn't have."""
    literal = {} if server.variables else server.env
    return [name for name, value in literal.items() if has_unexpanded_reference(value)]


def _shape_fault(entry: dict[str, Any]) -> InvalidEntry | None:
    for field in entry:
        if field not in _FIELDS:
            return InvalidEntry(
                f"remove {quote(field)}; a program takes command, args, env and cwd"
            )
    args, env = entry.get("args", []), entry.get("env", {})
    if not isinstance(entry.get("command"), str) or not entry["command"]:
        return InvalidEntry('set "command" to a program name or a "./" path')
    if not isinstance(args, list) or not all(isinstance(arg, str) for arg in args):
        return InvalidEntry('make "args" an array of strings')
    if not isinstance(env, dict):
        return InvalidEntry('make "env" an object of strings')
    for name, value in env.items():
        if not isinstance(value, str):
            return InvalidEntry(f'the value of {quote(name)} in "env" must be a string; quote it')
    if not isinstance(entry.get("cwd", ""), str):
        return InvalidEntry('make "cwd" a string')
    return None


def _text_fault(server: StdioServer) -> InvalidEntry | None:
    """Refuse what `execve` can't carry."""
    texts = {
        "command": server.command,
        "args": "".join(server.args),
        "env": "".join([*server.env, *server.env.values()]),
        "cwd": server.cwd or "",
    }
    for field, text in texts.items():
        if "\0" in text or not is_encodable(text):
            return InvalidEntry(f'"{field}" holds a NUL or a lone surrogate; remove it')
    for name in server.env:
        if not name or "=" in name:
            return InvalidEntry(
                f'{quote(name)} is no variable name; use a non-empty one without "="'
            )
    return None


def _command_fault(command: str) -> InvalidEntry | None:
    remedy = 'use a bare program name, or a "./" path to a file inside the plugin'
    if _leaves(command):
        message = f"the command {quote(command)} is outside the plugin; {remedy}"
        return InvalidEntry(message, "4.1", ESCAPE_RULE)
    if command.startswith("./") and posixpath.normpath(command) != ".":
        return None
    if command == "." or "/" in command or "\\" in command:
        return InvalidEntry(f"the command {quote(command)} is not allowed; {remedy}")
    if re.search(r"\s", command):
        # Not quoted back: a whole shell line may well hold a credential.
        return InvalidEntry('"command" is one program, not a shell line; move the rest to "args"')
    return None


def _cwd_fault(cwd: str | None) -> InvalidEntry | None:
    if cwd is None:
        return None
    remedy = 'start it with "./", "${PLUGIN_ROOT}" or "${PLUGIN_DATA}", and stay under that folder'
    anchor, _, rest = cwd.partition("/")
    relative = f"./{rest}" if anchor in _CWD_ANCHORS else cwd
    if _leaves(relative):
        return InvalidEntry(f"the cwd {quote(cwd)} escapes; {remedy}", "4.1", ESCAPE_RULE)
    if not relative.startswith("./"):
        return InvalidEntry(f"the cwd {quote(cwd)} is not allowed; {remedy}")
    return None


def _leaves(path: str) -> bool:
    return posixpath.normpath(path).partition("/")[0] in ("", "..")


def _env_fault(env: Mapping[str, str]) -> InvalidEntry | None:
    for name in RESERVED_NAMES:
        if name in env:
            message = f'{name} is set at launch; remove it from "env"'
            return InvalidEntry(message, "9.2", "env-reserved-name")
    for name, value in env.items():
        if is_credential(name, value):
            message = (
                f'{quote(name)} in "env" holds a credential, which anyone with the plugin can read;'
                f" remove it, and let the user grant it with secrets = [{quote(name)}]"
            )
            return InvalidEntry(message, "9.2", "secret-in-env")
    return None
