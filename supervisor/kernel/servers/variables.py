"""Give a server its variables. They come from its plugin's grants, never from our environment."""

import shlex
from typing import TypeVar

from attrs import evolve

from supervisor.bundle import RemoteServer, StdioServer, variables
from supervisor.bundle.credentials import RESERVED_NAMES
from supervisor.bundle.diagnostics import InvalidEntry
from supervisor.bundle.remote import parse_remote
from supervisor.bundle.stdio import parse_program, standard_command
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
    """Those that `resolve` and `reach` need for this server."""
    texts = list(settings.env.values())
    if isinstance(server, RemoteServer):
        used = {
            name for text in server.headers.values() for name in variables.referenced_names(text)
        }
        texts = [settings.env[name] for name in used & settings.env.keys() if server.variables]
        texts += settings.headers.get(server.name, {}).values()
    return sorted(
        {*settings.secrets, *(name for text in texts for name in secrets_named_in_text(text))}
    )


def resolve_variables(
    member: ConfiguredPlugin, server: Server, secrets: ProcessSecrets, workspace: str | None
) -> tuple[Server, dict[str, str]]:
    """The server with its references filled in, and the variables to set over its own.

    Only the headers of the first, and the second, can hold a secret. Raises `RefusedError`.
    """
    grants = _Grants(member, server.variables or variables.DeclaredVariables(), secrets, workspace)
    if isinstance(server, RemoteServer):
        return (_remote(server, grants) if server.variables else server), {}  # type: ignore[return-value]
    granted = {name: grants.value(name) for name in grants.names}
    if not server.variables:
        return server, granted
    return _program(server, grants, granted)  # type: ignore[return-value]


def with_plain_variables(server: Server, settings: PluginSettings) -> Server:
    """Its command, arguments or URL, as far as they are known without secrets or a workspace."""
    if not (declared := server.variables):
        return server
    plain = {
        k: v for k, v in settings.env.items() if not (secrets_named_in_text(v) or WORKSPACE in v)
    }

    def fill(text: str) -> str:
        return declared.fill(text, plain.get)[0]

    if isinstance(server, RemoteServer):
        return evolve(server, url=fill(server.url))
    command, args = standard_command(fill(server.command)), tuple(map(fill, server.args))
    return evolve(server, command=command, args=args)


class _Grants:
    """Fills texts, and gathers what is missing, so that one command can grant all of it."""

    def __init__(
        self,
        member: ConfiguredPlugin,
        declared: variables.DeclaredVariables,
        secrets: ProcessSecrets,
        workspace: str | None,
    ) -> None:
        self.settings = settings = member.settings
        self.names = list(dict.fromkeys([*settings.secrets, *settings.env]))
        self.has_workspace = any(WORKSPACE in each for each in (*settings.read, *settings.write))
        self._handle, self._declared = member.cli_name, declared
        self._secrets, self._workspace = secrets, workspace
        self._missing: list[str] = []

    def value(self, name: str) -> str:
        if name not in self.settings.env:
            return self._secrets[name]
        # Apart, so that neither a folder's name nor a secret is read as a placeholder.
        first, *rest = map(self._secrets.fill_text, self.settings.env[name].split(WORKSPACE))
        return first + "".join(find_workspace(self._workspace) + each for each in rest)

    def are_in(self, text: str) -> bool:
        return any(name in self.names for name in variables.referenced_names(text))

    def needs_launcher(self, text: str) -> bool:
        """Whether the plugin's own part of it holds an anchor, which only the launcher knows."""
        blanks = {name: "-" if self.value(name) else "" for name in self.names}
        return _has_anchor(self._declared.fill(text, blanks.get)[0])

    def fill(self, text: str, exposed: str = "") -> str:
        """`exposed` names a place that is no place for a secret."""

        def granted(name: str) -> str | None:
            if name == variables.WORKSPACE:
                return find_workspace(self._workspace) if self.has_workspace else None
            if name not in self.names:
                return None
            if exposed and (
                name not in self.settings.env or secrets_named_in_text(self.settings.env[name])
            ):
                raise self._exposure(name, exposed)
            value = self.value(name)
            # The launcher would take it for the plugin's own words, and expand it.
            if exposed and _has_anchor(value):
                raise _refusal(f"the value of {name} holds a placeholder. Grant the path itself")
            return value

        filled, missing = self._declared.fill(text, granted)
        self._missing += missing
        return filled

    def require_all(self) -> None:
        if not (missing := list(dict.fromkeys(self._missing))[:16]):
            return
        secret = [name for name in missing if name in self._declared.secrets]
        options = {name: f"--env {name}=VALUE" for name in missing}
        options |= {name: f"--secret {name}" for name in secret}
        if variables.WORKSPACE in options:
            options[variables.WORKSPACE] = f"--read {shlex.quote(WORKSPACE)}"
        commands = [f"plugsup secret set {name}" for name in secret]
        commands.append(f"plugsup grant {self._handle} {' '.join(options.values())}")
        raise _refusal(f"it is not granted {', '.join(missing)}. Run: {' && '.join(commands)}")

    def _exposure(self, name: str, place: str) -> RefusedError:
        option = "--env" if name in self.settings.env else "--secret"
        return _refusal(
            f"the secret {name} would show in its {place}. Have the plugin take it from a variable"
            f" or a header; or, if it may show: plugsup revoke {self._handle} {option} {name}"
            f" && plugsup grant {self._handle} --env {name}=VALUE"
        )


def _program(
    server: StdioServer, grants: _Grants, granted: dict[str, str]
) -> tuple[StdioServer, dict[str, str]]:
    own = dict(_EXPORTED)
    if grants.has_workspace:
        granted.setdefault("CLAUDE_PROJECT_DIR", grants.fill(WORKSPACE))
    for name, text in server.env.items():
        # A grant replaces the plugin's value, unless that is made from it: `A = "Bearer ${A}"`.
        if name in grants.names and name not in variables.referenced_names(text):
            continue
        granted.pop(name, None)
        if not grants.are_in(text) or grants.needs_launcher(text):
            own[name] = grants.fill(text, "environment, joined to a path")
        else:
            granted[name] = grants.fill(text)
    entry = {
        "command": standard_command(grants.fill(server.command, "command")),
        "args": [grants.fill(argument, "arguments") for argument in server.args],
        "env": own,
        "cwd": grants.fill(server.cwd or "./", "working folder"),
    }
    grants.require_all()
    if isinstance(resolved := parse_program(server.name, entry), InvalidEntry):
        raise _refusal(f"with its variables filled in, {resolved.message}")
    return resolved, granted


def _remote(server: RemoteServer, grants: _Grants) -> RemoteServer:
    replaced = set(map(str.lower, grants.settings.headers.get(server.name, ())))
    url, headers = grants.fill(server.url, "URL"), {}
    for name, text in server.headers.items():
        if name.lower() not in replaced:
            value = grants.fill(text).strip()
            # What is left of an optional token would be taken for a wrong one.
            if value not in ("", "Bearer"):
                headers[name] = value
    grants.require_all()
    resolved = parse_remote(server.name, server.type, {"url": url, "headers": headers})
    if isinstance(resolved, InvalidEntry):
        raise _refusal(f"with its variables filled in, {resolved.message}")
    confidential = tuple(name for name in headers if grants.are_in(server.headers[name]))
    return evolve(resolved, confidential=confidential)


def _has_anchor(text: str) -> bool:
    return any(f"${{{anchor}}}" in text for anchor in RESERVED_NAMES)


def _refusal(message: str) -> RefusedError:
    return RefusedError(message, section="vendor", rule="variable-refused", final=True)
