"""A `BareServer` as a plugin's `mcp.json` entry, with its credentials apart."""

import hashlib
import json
import re
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from attrs import evolve, field, frozen

from supervisor.bundle.credentials import is_credential
from supervisor.bundle.diagnostics import InvalidEntry
from supervisor.bundle.remote import TransportType, parse_remote
from supervisor.bundle.stdio import parse_stdio
from supervisor.importer import credentials
from supervisor.importer.commands import CommandResolver, ResolvedCommand
from supervisor.importer.launchers import (
    is_container_engine,
    package_of,
    server_arguments_start,
    strip_launchers,
)
from supervisor.importer.proposals import GrantProposer
from supervisor.importer.values import HOLE, BareServer, CannotImportError, hole
from supervisor.settings import PLACEHOLDER_LOOKALIKE, ToolRules
from supervisor.store import Config, SecretError
from supervisor.store.grants import Grant
from supervisor.store.secrets import decode_secret

MAX_WORDS = 256

# The sandbox has its own, and these would lead out of it to nothing.
_REPLACED = re.compile(r"PATH|HOME|TMPDIR|PLUGIN_(ROOT|DATA)|(?i:(https?|all|no)_proxy)")
_SCHEME = re.compile(r"(?i)(?:(?:bearer|basic|token) +)?")


class SecretSlot(NamedTuple):
    """A variable or a header: `key` is "env" or "headers"."""

    key: str
    name: str


@frozen
class ServerWrapper:
    name: str
    entry: dict[str, Any]
    # The command line or the URL, which is free of credentials.
    runs: str
    # What it runs, without version or arguments.
    package: str
    # The variables and headers that have a secret, with holes.
    templates: dict[SecretSlot, str]
    moved: dict[str, str] = field(repr=False)
    proposed: tuple[Grant, ...]
    withheld: dict[Grant, str]
    tools: ToolRules
    timeouts: dict[str, float]
    notes: tuple[str, ...]

    @property
    def is_container(self) -> bool:
        return is_container_engine(self.entry.get("command", ""))

    @property
    def label(self) -> str:
        """Grants belong to this. Whatever could change what runs is in it, so none is inherited."""
        whole = json.dumps([self.entry, sorted(self.templates.items())], sort_keys=True)
        return f"{self.package} {hashlib.sha256(whole.encode()).hexdigest()[:32]}"


class WrapperBuilder:
    def __init__(self, config: Config) -> None:
        self._programs, self._proposer = CommandResolver(), GrantProposer(config)

    def wrap(
        self, server: BareServer, *, public: bool = False, granted: Mapping[str, str] = {}
    ) -> ServerWrapper:
        """With `public`, what looks like a credential in the command or the URL is none.

        `granted` are plain variables that it gets from the config. They too lead to proposals.
        """
        server = strip_launchers(server)
        if len(server.argv) + len(server.env) + len(server.headers) > MAX_WORDS:
            raise CannotImportError(f"it has over {MAX_WORDS} arguments, variables and headers")
        _refuse_exposure(server, public)
        key = "headers" if server.url else "env"
        moved: dict[str, str] = {}
        plain, templates, notes = {}, {}, []
        for name, value in (server.headers if server.url else server.env).items():
            if key == "env" and _REPLACED.fullmatch(name):
                notes.append(f"its {name} is left out, since plugsup sets that")
            elif template := _template(
                SecretSlot(key, name), value, moved, name in server.confidential
            ):
                templates[SecretSlot(key, name)] = template
            else:
                plain[name] = value
        if server.url:
            program, entry = ResolvedCommand(server), _remote(server, plain, templates)
            package = server.url.split("/")[2].lower()
        else:
            program = self._programs.place(evolve(server, env=plain))
            entry, package = _stdio(program), package_of(program.server.argv)
        # A database's address is inside its credential. A credential is never shown as a path.
        urls = {name: value for name, value in moved.items() if re.match(r"[a-z+]+://", value)}
        seen = evolve(
            program.server, env={**urls, **(program.server.env if server.argv else {}), **granted}
        )
        is_free = is_container_engine(entry.get("command", ""))
        grants = ([], {}) if is_free else self._proposer.propose(evolve(program, server=seen))
        return ServerWrapper(
            name=server.name,
            entry=entry,
            runs=server.url or shlex.join(program.server.argv),
            package=re.sub(r"[^\w@/.:-]", "_", package[:80], flags=re.A),
            templates=templates,
            moved=moved,
            proposed=tuple(grants[0]),
            withheld=grants[1],
            tools=server.tools,
            timeouts=server.timeouts,
            notes=tuple(dict.fromkeys([*program.server.notes, *notes])),
        )


def _refuse_exposure(server: BareServer, public: bool) -> None:
    if "\0" in server.url or (not public and credentials.url_has_credential(server.url)):
        raise CannotImportError(
            "its URL holds a credential, or something like one, which would be stored in the"
            " clear. Use a header or `plugsup login` if the server allows"
        )
    if "\0" in (server.cwd or ""):
        raise CannotImportError("its cwd names a variable that cannot be filled in")
    secrets = {k: v for k, v in server.env.items() if "\0" in v or credentials.looks_secret(k, v)}
    telling = {*(f"${name}" for name in secrets), *(() if public else secrets.values())}
    for position, word in enumerate(server.argv):
        if "\0" in word or telling & {word, *re.split(r"""[\s=:"'}]""", word.replace("${", "$"))}:
            raise CannotImportError(
                f"argument {position} takes a secret, an input or an unset variable, and any user"
                " could read it in `ps`. Pass it in env if the server allows"
            )
    found = credentials.find_credential_argument(server.argv)
    if found is None:
        found = credentials.find_short_option_credential(
            server.argv, server_arguments_start(server.argv)
        )
    if found is not None and not public:
        raise CannotImportError(
            f"argument {found} holds a credential, or something like one, and any user could read"
            " it in `ps`. Pass it in env if the server allows; if it is none, use `add --public`"
        )


def _template(slot: SecretSlot, value: str, moved: dict[str, str], known: bool) -> str | None:
    """The value with holes, if it has a secret. A literal one is added to `moved`."""
    if "\0" in slot.name or credentials.find_credential_argument([slot.name]) is not None:
        raise CannotImportError("the name of a variable or a header is itself like a credential")
    if HOLE.search(value):
        # It would become a grant, and could name any secret of the user's.
        if PLACEHOLDER_LOOKALIKE.search(HOLE.sub("{", value)) or "${" in value:
            raise CannotImportError(f"{slot.name} holds a placeholder of plugsup's")
        if credentials.has_credential_beside_holes(value):
            raise CannotImportError(
                f"{slot.name} joins a credential to a reference. Use one or the other"
            )
        template = value
    elif known or credentials.looks_secret(slot.name, value):
        scheme = _SCHEME.match(value)
        start = scheme.end() if scheme else 0
        try:
            moved[slot.name] = decode_secret(
                slot.name, value[start:].encode(errors="surrogatepass")
            )
        except SecretError as fault:
            raise CannotImportError(str(fault)) from None
        template = value[:start] + hole("moved", slot.name)
    elif slot.key == "env" and is_credential(slot.name, value):
        # As USE_TOKEN=true: no secret, but an mcp.json may not hold it.
        if PLACEHOLDER_LOOKALIKE.search(value):
            raise CannotImportError(f"{slot.name} holds a placeholder of plugsup's")
        template = value
    else:
        return None
    if slot.key == "env" and not re.fullmatch(r"[A-Za-z_][\w.-]{0,99}", slot.name, re.A):
        raise CannotImportError("a variable with a secret needs a name of letters, digits and _")
    return template


def _remote(
    server: BareServer, plain: dict[str, str], templates: dict[SecretSlot, str]
) -> dict[str, Any]:
    by_path = server.url.partition("?")[0].rstrip("/").endswith("/sse")
    sse = by_path if server.sse is None else server.sse
    transport: TransportType = "sse" if sse else "streamable-http"
    every = plain | {slot.name: HOLE.sub("-", text) for slot, text in templates.items()}
    _require(parse_remote("", transport, {"url": server.url, "headers": every}))
    return {"type": transport, "url": server.url, **({"headers": plain} if plain else {})}


def _stdio(program: ResolvedCommand) -> dict[str, Any]:
    command, *args = *program.starter, *program.server.argv
    entry = {"command": command, "args": args, "env": program.server.env}
    _require(parse_stdio("", entry))
    return {"type": "stdio", **entry}


def _require(parsed: object) -> None:
    if isinstance(parsed, InvalidEntry):
        raise CannotImportError(parsed.message)
