"""Fill in the `${NAME}` references in a server's entry, and work out its environment.

Vendors' plugins use such references. Their values come from the user's grants, and never from our
own environment. A secret may go only where other processes can't see it: in a variable or a header.
"""

import shlex
from typing import TypeVar

from attrs import evolve

from supervisor.bundle import RemoteServer, StdioServer, variables
from supervisor.bundle.credentials import RESERVED_NAMES
from supervisor.bundle.diagnostics import InvalidEntry
from supervisor.bundle.remote import parse_remote
from supervisor.bundle.stdio import parse_program, standard_command
from supervisor.bundle.variables import DeclaredVariables, referenced_names
from supervisor.kernel.model.events import CONFIG_ORIGIN
from supervisor.kernel.model.storage import ConfiguredPlugin
from supervisor.kernel.secrets.placeholders import ProcessSecrets
from supervisor.launch import RefusedError, find_workspace
from supervisor.settings import WORKSPACE, PluginSettings, secrets_named_in_text

Server = TypeVar("Server", bound=StdioServer | RemoteServer)

# The vendors' clients set these, and servers read them without saying so.
_EXPORTED = {
    "CLAUDE_PLUGIN_ROOT": "${PLUGIN_ROOT}",
    "CURSOR_PLUGIN_ROOT": "${PLUGIN_ROOT}",
    "CLAUDE_PLUGIN_DATA": "${PLUGIN_DATA}",
}


def secret_names(settings: PluginSettings, server: StdioServer | RemoteServer) -> list[str]:
    """The secrets that must be looked up to start this server."""
    texts = list(settings.env.values())
    if isinstance(server, RemoteServer):
        used = {name for text in server.headers.values() for name in referenced_names(text)}
        texts = [settings.env[name] for name in used & settings.env.keys() if server.variables]
        texts += settings.headers.get(server.name, {}).values()
    return sorted(set(settings.secrets).union(*map(secrets_named_in_text, texts)))


def resolve_variables(
    config: ConfiguredPlugin, server: Server, secrets: ProcessSecrets, workspace: str | None
) -> tuple[Server, dict[str, str]]:
    """The server with its references filled in, and the variables to set over its own.

    Only the server's headers and the variables can hold a secret. Raises `RefusedError`.
    """
    filler = _Filler(config, server.variables or DeclaredVariables(), secrets, workspace)
    if isinstance(server, RemoteServer):
        return (_resolve_remote(server, filler) if server.variables else server), {}  # type: ignore[return-value]
    granted = {name: filler.value(name) for name in filler.names}
    if not server.variables:
        return server, granted
    return _resolve_program(server, filler, granted)  # type: ignore[return-value]


def with_plain_variables(server: Server, settings: PluginSettings) -> Server:
    """The server, with the references filled in that need neither a secret nor a workspace."""
    if not (declared := server.variables):
        return server
    env = settings.env.items()
    plain = {k: v for k, v in env if not (secrets_named_in_text(v) or WORKSPACE in v)}

    def fill(text: str) -> str:
        filled, _ = declared.fill(text, plain.get)
        return filled

    if isinstance(server, RemoteServer):
        return evolve(server, url=fill(server.url))
    command, args = standard_command(fill(server.command)), tuple(map(fill, server.args))
    return evolve(server, command=command, args=args)


class _Filler:
    """Fills in references from grants. It gathers the missing ones, to ask for all at once."""

    def __init__(
        self,
        config: ConfiguredPlugin,
        declared: DeclaredVariables,
        secrets: ProcessSecrets,
        workspace: str | None,
    ) -> None:
        self.settings = settings = config.settings
        self.names = list(dict.fromkeys([*settings.secrets, *settings.env]))
        self._cli_name, self._declared = config.cli_name, declared
        self._secrets, self._workspace = secrets, workspace
        self._missing: list[str] = []

    def value(self, name: str) -> str:
        if name not in self.settings.env:
            return self._secrets[name]
        # Piece by piece, so that no folder name or secret is itself read as a placeholder.
        first, *rest = map(self._secrets.fill_text, self.settings.env[name].split(WORKSPACE))
        return first + "".join(find_workspace(self._workspace) + part for part in rest)

    def is_used_in(self, text: str) -> bool:
        """Whether the text refers to a granted variable."""
        return any(name in self.names for name in referenced_names(text))

    def needs_launcher(self, text: str) -> bool:
        """Whether the plugin wrote a `${PLUGIN_ROOT}` or the like, which the launcher expands."""
        blanks = {name: "-" if self.value(name) else "" for name in self.names}
        filled, _ = self._declared.fill(text, blanks.get)
        return _has_launcher_variable(filled)

    def fill(self, text: str, exposed: str = "") -> str:
        """Fill in a text. If others can see it, `exposed` names it, and secrets are refused."""

        def granted(name: str) -> str | None:
            if name == variables.WORKSPACE:
                return find_workspace(self._workspace) if self.settings.includes_workspace else None
            if name not in self.names:
                return None
            env = self.settings.env
            if exposed and (name not in env or secrets_named_in_text(env[name])):
                raise self._exposure_error(name, exposed)
            value = self.value(name)
            # The launcher would take it for the plugin's own words, and expand it.
            if exposed and _has_launcher_variable(value):
                raise _refusal(f"the value of {name} holds a placeholder. Grant the path itself")
            return value

        filled, missing = self._declared.fill(text, granted)
        self._missing += missing
        return filled

    def require_all(self) -> None:
        """Refuse the launch if any reference had no value, with the commands that grant it."""
        if not (missing := list(dict.fromkeys(self._missing))[:16]):
            return
        secret = [name for name in missing if name in self._declared.secrets]
        options = {name: f"--env {name}=VALUE" for name in missing}
        options |= {name: f"--secret {name}" for name in secret}
        if variables.WORKSPACE in options:
            options[variables.WORKSPACE] = f"--read {shlex.quote(WORKSPACE)}"
        commands = [f"plugsup secret set {name}" for name in secret]
        commands.append(f"plugsup grant {self._cli_name} {' '.join(options.values())}")
        raise _refusal(f"it is not granted {', '.join(missing)}. Run: {' && '.join(commands)}")

    def _exposure_error(self, name: str, place: str) -> RefusedError:
        option = "--env" if name in self.settings.env else "--secret"
        return _refusal(
            f"the secret {name} would show in its {place}. Have the plugin take it from a variable"
            f" or a header; or, if it may show: plugsup revoke {self._cli_name} {option} {name}"
            f" && plugsup grant {self._cli_name} --env {name}=VALUE"
        )


def _resolve_program(
    server: StdioServer, filler: _Filler, granted: dict[str, str]
) -> tuple[StdioServer, dict[str, str]]:
    declared = dict(_EXPORTED)
    if filler.settings.includes_workspace:
        granted.setdefault("CLAUDE_PROJECT_DIR", filler.fill(WORKSPACE))
    for name, text in server.env.items():
        # A grant replaces the plugin's value, unless that is made from it: `A = "Bearer ${A}"`.
        if name in filler.names and name not in referenced_names(text):
            continue
        granted.pop(name, None)
        if not filler.is_used_in(text) or filler.needs_launcher(text):
            declared[name] = filler.fill(text, "environment, joined to a path")
        else:
            granted[name] = filler.fill(text)
    entry = {
        "command": standard_command(filler.fill(server.command, "command")),
        "args": [filler.fill(argument, "arguments") for argument in server.args],
        "env": declared,
        "cwd": filler.fill(server.cwd or "./", "working folder"),
    }
    filler.require_all()
    if isinstance(resolved := parse_program(server.name, entry), InvalidEntry):
        raise _refusal(f"with its variables filled in, {resolved.message}")
    return resolved, granted


def _resolve_remote(server: RemoteServer, filler: _Filler) -> RemoteServer:
    replaced = set(map(str.lower, filler.settings.headers.get(server.name, ())))
    url, headers = filler.fill(server.url, "URL"), {}
    for name, text in server.headers.items():
        if name.lower() not in replaced:
            value = filler.fill(text).strip()
            # What is left of an optional token would be taken for a wrong one.
            if value not in ("", "Bearer"):
                headers[name] = value
    filler.require_all()
    resolved = parse_remote(server.name, server.type, {"url": url, "headers": headers})
    if isinstance(resolved, InvalidEntry):
        raise _refusal(f"with its variables filled in, {resolved.message}")
    confidential = tuple(name for name in headers if filler.is_used_in(server.headers[name]))
    return evolve(resolved, confidential=confidential)


def _has_launcher_variable(text: str) -> bool:
    return any(f"${{{name}}}" in text for name in RESERVED_NAMES)


def _refusal(message: str) -> RefusedError:
    return RefusedError(
        message, section="vendor", rule="variable-refused", final=True, origin=CONFIG_ORIGIN
    )
