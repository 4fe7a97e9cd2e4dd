"""Fill in the references and placeholders in a server's entry, and work out its environment.

Vendors' plugins use references such as `${NAME}`. Their values come from the user's grants, and
never from our own environment. What the user writes, in a granted variable or an added server,
has placeholders: `${WORKSPACE}`, `${PLUGIN_DATA}` and `{{cred:NAME}}`.

A secret goes where other processes can't see it: in a variable or a header. It goes into an
argument only if the user has named it in `argument_secrets`.
"""

import os
import re
import shlex
from itertools import takewhile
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
from supervisor.launch.containment import is_within
from supervisor.settings import PLACEHOLDER, WORKSPACE, PluginSettings, secrets_named_in_text

Server = TypeVar("Server", bound=StdioServer | RemoteServer)

PLUGIN_DATA = "${PLUGIN_DATA}"
_ARGUMENTS = "arguments"
_OWN_PLACEHOLDER = re.compile(rf"\$\{{(?:WORKSPACE|PLUGIN_DATA)\}}|{PLACEHOLDER.pattern}")
# The words between a runner and its options, as in `npm exec` and `uv tool run`.
_SUBCOMMANDS = ("exec", "x", "tool", "run")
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
    names = set(settings.secrets).union(*map(secrets_named_in_text, texts))
    return sorted(names.union(_argument_secrets_used(settings, server)))


def _argument_secrets_used(
    settings: PluginSettings, server: StdioServer | RemoteServer
) -> set[str]:
    if isinstance(server, RemoteServer) or not settings.argument_secrets:
        return set()
    texts = [*server.args, *server.env.values(), *settings.extra_args.get(server.name, ())]
    used = {name for text in texts for name in secrets_named_in_text(text)}
    if server.variables:
        used.update(*map(referenced_names, texts))
    return used.intersection(settings.argument_secrets)


def resolve_variables(
    config: ConfiguredPlugin,
    server: Server,
    secrets: ProcessSecrets,
    workspace: str | None,
    data: str = PLUGIN_DATA,
) -> tuple[Server, dict[str, str]]:
    """The server with its references filled in, and the variables to set over its own.

    `data` is the plugin's data folder. Raises `RefusedError`.
    """
    filler = _Filler(config, server, secrets, workspace, data)
    if isinstance(server, RemoteServer):
        return (_resolve_remote(server, filler) if server.variables else server), {}  # type: ignore[return-value]
    granted = {name: filler.value(name) for name in filler.names}
    program: StdioServer = server
    if program.variables:
        program, granted = _resolve_program(program, filler, granted)
    elif program.has_placeholders:
        program = _resolve_placeholders(program, filler)
    extra = [filler.fill_own(word) for word in config.settings.extra_args.get(server.name, ())]
    filler.require_all()
    return _with_arguments(program, config.settings, extra), granted  # type: ignore[return-value]


def with_plain_variables(server: Server, settings: PluginSettings) -> Server:
    """The server as far as it is known without a secret or a workspace."""
    env = settings.env.items()
    plain = {k: v for k, v in env if not (secrets_named_in_text(v) or WORKSPACE in v)}

    def fill(text: str) -> str:
        if server.variables:
            text, _ = server.variables.fill(text, plain.get)
        return text

    if isinstance(server, RemoteServer):
        return evolve(server, url=fill(server.url))
    program: StdioServer = server
    if program.variables:
        command, args = standard_command(fill(program.command)), tuple(map(fill, program.args))
        program = evolve(program, command=command, args=args)
    extra = list(settings.extra_args.get(server.name, ()))
    return _with_arguments(program, settings, extra)  # type: ignore[return-value]


def _with_arguments(server: StdioServer, settings: PluginSettings, extra: list[str]) -> StdioServer:
    """Put the user's `runner_args` before the server's arguments, and `extra` after them."""
    options = settings.runner_args.get(server.name, ())
    if not (options or extra):
        return server
    subcommand: list[str] = []
    if server.command in ("npm", "uv", "bun"):
        subcommand = list(takewhile(_SUBCOMMANDS.__contains__, server.args))
    if server.command == "npm" and extra and "--" not in server.args:
        extra = ["--", *extra]  # npm would take them for its own.
    return evolve(server, args=(*subcommand, *options, *server.args[len(subcommand) :], *extra))


class _Filler:
    """Fills in references from grants. It gathers the missing ones, to ask for all at once."""

    def __init__(
        self,
        config: ConfiguredPlugin,
        server: StdioServer | RemoteServer,
        secrets: ProcessSecrets,
        workspace: str | None,
        data: str,
    ) -> None:
        self.settings = settings = config.settings
        self.names = list(dict.fromkeys([*settings.secrets, *settings.env]))
        # The names that a reference may have. Only `names` are also set as variables.
        self._referable = {*self.names, *_argument_secrets_used(settings, server)}
        self._cli_name, self._declared = config.cli_name, server.variables or DeclaredVariables()
        self._secrets, self._workspace, self._data = secrets, workspace, data
        # For each name that lacks a grant, the option that gives it.
        self._missing: dict[str, str] = {}

    def value(self, name: str, *, for_launcher: bool = False) -> str:
        if name not in self.settings.env:
            return _plain_to_launcher(self._secrets[name]) if for_launcher else self._secrets[name]
        return self._fill_placeholders(self.settings.env[name], for_launcher)

    def fill_own(self, text: str) -> str:
        """Fill in the placeholders of an argument, if they are granted."""
        lacking = set(secrets_named_in_text(text)).difference(self.settings.argument_secrets)
        self._missing |= dict.fromkeys(sorted(lacking), "--argument-secret")
        if lacking or self._lacks_workspace(text):
            return text
        return self._fill_placeholders(text, for_launcher=True)

    def fill_workspace(self, text: str) -> str:
        """Fill in only `${WORKSPACE}`, if it is granted."""
        if WORKSPACE not in text or self._lacks_workspace(text):
            return text
        return text.replace(WORKSPACE, _plain_to_launcher(find_workspace(self._workspace)))

    def is_in_workspace(self, path: str) -> bool:
        return is_within(os.path.normpath(path), self._workspace) if self._workspace else False

    def is_used_in(self, text: str) -> bool:
        """Whether the text refers to a granted variable."""
        return any(name in self._referable for name in referenced_names(text))

    def needs_launcher(self, text: str) -> bool:
        """Whether the plugin wrote a `${PLUGIN_ROOT}` or the like, which the launcher expands."""
        blanks = {name: "-" if self.value(name) else "" for name in self._referable}
        filled, _ = self._declared.fill(text, blanks.get)
        return _has_launcher_variable(filled)

    def fill(self, text: str, exposed: str = "") -> str:
        """Fill in a text's references. If others can see it, `exposed` names the place."""

        def granted(name: str) -> str | None:
            if name == variables.WORKSPACE:
                return find_workspace(self._workspace) if self.settings.includes_workspace else None
            if name not in self._referable:
                return None
            if exposed:
                self._check_exposure(name, exposed)
                # The launcher would take it for the plugin's own words, and expand it.
                if "${PLUGIN_ROOT}" in self.settings.env.get(name, ""):
                    raise _refusal(
                        f"the value of {name} holds a placeholder. Grant the path itself"
                    )
            return self.value(name, for_launcher=bool(exposed))

        filled, missing = self._declared.fill(text, granted)
        for name in missing:
            if name not in self._declared.secrets:
                self._missing[name] = "--env"
            elif exposed == _ARGUMENTS:
                self._missing[name] = "--argument-secret"
            else:
                self._missing.setdefault(name, "--secret")
        return filled

    def require_all(self) -> None:
        """Refuse the launch if any reference had no value, with the commands that grant it."""
        if not (missing := list(self._missing)[:16]):
            return
        commands, options = [], []
        for name in missing:
            if name == variables.WORKSPACE:
                options.append(f"--read {shlex.quote(WORKSPACE)}")
            elif self._missing[name] == "--env":
                options.append(f"--env {name}=VALUE")
            else:
                commands.append(f"plugsup secret set {name}")
                options.append(f"{self._missing[name]} {name}")
        commands.append(f"plugsup grant {self._cli_name} {' '.join(options)}")
        message = f"it is not granted {', '.join(missing)}"
        if "--argument-secret" in self._missing.values():
            message += ", and `ps` will show a secret in its arguments"
        raise _refusal(f"{message}. Run: {' && '.join(commands)}")

    def _lacks_workspace(self, text: str) -> bool:
        if lacks := WORKSPACE in text and not self.settings.includes_workspace:
            self._missing[variables.WORKSPACE] = "--read"
        return lacks

    def _fill_placeholders(self, text: str, for_launcher: bool) -> str:
        """Fill in a text of the user's, in one pass: no folder or secret is itself filled in.

        The launcher expands `${PLUGIN_DATA}` in what it is given, so there that is left to it.
        """

        def replace(placeholder: re.Match[str]) -> str:
            if placeholder[0] == PLUGIN_DATA:
                return PLUGIN_DATA if for_launcher else self._data
            name = placeholder[1]
            value = self._secrets[name] if name else find_workspace(self._workspace)
            return _plain_to_launcher(value) if for_launcher else value

        return _OWN_PLACEHOLDER.sub(replace, text)

    def _check_exposure(self, name: str, place: str) -> None:
        """Refuse to put a variable's secrets in this place, unless the user has allowed that."""
        env, plugin = self.settings.env, self._cli_name
        secrets = secrets_named_in_text(env[name]) if name in env else [name]
        if place == _ARGUMENTS:
            secrets = [each for each in secrets if each not in self.settings.argument_secrets]
        if not secrets:
            return
        if place == _ARGUMENTS:
            options = " ".join(f"--argument-secret {secret}" for secret in secrets)
            remedy = (
                f"If `ps` may show it to this machine's users: plugsup grant {plugin} {options}"
            )
        else:
            option = "--env" if name in env else "--secret"
            remedy = (
                "Have the plugin take it from a variable or a header; or, if it may show: plugsup"
                f" revoke {plugin} {option} {name} && plugsup grant {plugin} --env {name}=VALUE"
            )
        raise _refusal(f"the secret {name} would show in its {place}. {remedy}")


def _resolve_placeholders(server: StdioServer, filler: _Filler) -> StdioServer:
    return evolve(
        server,
        args=tuple(map(filler.fill_own, server.args)),
        env={name: filler.fill_workspace(text) for name, text in server.env.items()},
        cwd=server.cwd and filler.fill_workspace(server.cwd),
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
    cwd = server.cwd or "./"
    if variables.WORKSPACE in referenced_names(cwd) and not filler.settings.includes_workspace:
        cwd = "./"  # It asks for the workspace, and can run without.
    cwd = filler.fill(cwd, "working folder")
    is_in_workspace = filler.is_in_workspace(cwd)
    entry = {
        "command": standard_command(filler.fill(server.command, "command")),
        "args": [filler.fill(argument, _ARGUMENTS) for argument in server.args],
        "env": declared,
        "cwd": "./" if is_in_workspace else cwd,
    }
    filler.require_all()
    if isinstance(resolved := parse_program(server.name, entry), InvalidEntry):
        raise _refusal(f"with its variables filled in, {resolved.message}")
    return evolve(resolved, cwd=cwd), granted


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


def _plain_to_launcher(value: str) -> str:
    """Return a secret or a folder, unless the launcher would take a part for a placeholder."""
    if _has_launcher_variable(value):
        raise _refusal("a secret or the workspace holds the text of a placeholder. Change it")
    return value


def _refusal(message: str) -> RefusedError:
    return RefusedError(
        message, section="vendor", rule="variable-refused", final=True, origin=CONFIG_ORIGIN
    )
