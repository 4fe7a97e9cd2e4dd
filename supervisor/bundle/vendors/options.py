"""The values that a vendor's plugin wants from its user, and the grants that it therefore needs."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import attrs

from supervisor.bundle.permissions import MAX_ENTRIES, MAX_LENGTH, Permissions
from supervisor.bundle.remote import RemoteServer
from supervisor.bundle.stdio import StdioServer
from supervisor.bundle.variables import (
    NAME,
    WORKSPACE,
    DeclaredVariables,
    referenced_names,
    standard_placeholders,
)

MAX_OPTIONS, MAX_DEFAULT = 256, 4096

# Ours are not the plugin's to see, and it needs no grant to have its own.
BUILTIN_DEFAULTS = {
    "HOME": "${PLUGIN_DATA}",
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "TMPDIR": "${PLUGIN_DATA}",
}

_SECRET = re.compile(
    r"(key|token|secret|password|passwd|credentials?|auth|(?<![a-z])pat)$", re.IGNORECASE
)


@attrs.frozen
class VendorOption:
    # None: it must be given.
    default: str | None
    # None: the manifest doesn't say.
    is_secret: bool | None


def declared_options(fields: dict[str, Any]) -> dict[str, VendorOption]:
    """From Claude's `userConfig`, Cursor's `variables` and Gemini's `settings`."""
    schema, config = _table(fields.get("variables")), _table(fields.get("userConfig"))
    needed = {each for each in _array(schema.get("required")) if isinstance(each, str)}
    found: list[tuple[Any, Any, bool]] = [
        *((name, each, False) for name, each in config.items()),
        *((name, each, name in needed) for name, each in _table(schema.get("properties")).items()),
        # Gemini asks for every one of them.
        *((_table(each).get("envVar"), each, True) for each in _array(fields.get("settings"))),
    ]
    options = {}
    for name, entry, is_needed in found[:MAX_OPTIONS]:
        if isinstance(name, str) and NAME.fullmatch(name) and isinstance(entry, dict):
            default = as_text(entry.get("default"))
            if not (isinstance(default, str) and default.isprintable()) or default[MAX_DEFAULT:]:
                default = None if entry.get("required", is_needed) else ""
            secret = entry.get("sensitive")
            options[name] = VendorOption(
                default and standard_placeholders(default),
                None if secret is None else bool(secret),
            )
    return options


def variables_of(
    server: StdioServer | RemoteServer, options: Mapping[str, VendorOption]
) -> DeclaredVariables:
    defaults, secrets = {}, []
    headers = server.headers.items() if isinstance(server, RemoteServer) else ()
    tokens = names_in(text for name, text in headers if name.lower() == "authorization")
    for name in names_in(texts_of(server)):
        option = options.get(name, VendorOption(BUILTIN_DEFAULTS.get(name), None))
        if option.default is not None:
            defaults[name] = option.default
        guess = name in tokens or _SECRET.search(name)
        if guess if option.is_secret is None else option.is_secret:
            secrets.append(name)
    return DeclaredVariables(defaults, tuple(secrets))


def exposed_secrets(server: StdioServer | RemoteServer) -> list[str]:
    """The secrets that it wants in a place where none is put."""
    secrets = server.variables.secrets if server.variables else ()
    return [name for name in names_in(_exposed(server)) if name in secrets]


def needed_permissions(
    servers: Iterable[StdioServer | RemoteServer], options: Mapping[str, VendorOption]
) -> tuple[Permissions, tuple[str, ...]]:
    """What the servers can't start without, and the variables that they can."""
    hosts: list[str] = []
    secrets: list[str] = []
    plain: list[str] = []
    optional = [*options]
    for server in servers:
        declared, exposed = server.variables or DeclaredVariables(), exposed_secrets(server)
        texts = texts_of(server)
        optional += names_in(texts)
        for name in (name for text in texts for name in declared.fill(text, _nothing)[1]):
            is_secret = name in declared.secrets and name not in exposed
            (secrets if is_secret else plain).append(name)
        hosts += _hosts(server, declared)
    permissions = Permissions(
        read=(f"${{{WORKSPACE}}}",) * (WORKSPACE in plain),
        hosts=_bounded(hosts),
        secrets=_bounded(secrets),
        env=_bounded(name for name in plain if name != WORKSPACE),
    )
    return permissions, _bounded(set(optional) - {*secrets, *plain, *BUILTIN_DEFAULTS, WORKSPACE})


def texts_of(server: StdioServer | RemoteServer) -> list[str]:
    table = server.headers if isinstance(server, RemoteServer) else server.env
    return [*_exposed(server), *table.values()]


def names_in(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name for text in texts for name in referenced_names(text)))


def as_text(value: Any) -> Any:
    """A number or a switch as the clients would pass it on; anything else as it is."""
    return str(value).lower() if isinstance(value, int | float) else value


def _exposed(server: StdioServer | RemoteServer) -> list[str]:
    if isinstance(server, RemoteServer):
        return [server.url]
    return [server.command, *server.args, server.cwd or ""]


def _hosts(server: StdioServer | RemoteServer, declared: DeclaredVariables) -> Iterator[str]:
    texts = _exposed(server)
    # Of programs, only this bridge is known to connect to the URL that it is given.
    if isinstance(server, RemoteServer) or any(t.split("@")[0] == "mcp-remote" for t in texts):
        for text in texts:
            with suppress(ValueError):
                url = urlsplit(declared.fill(text, _nothing)[0])
                if url.scheme in ("http", "https") and re.fullmatch(r"[\w.:\[\]-]+", url.netloc):
                    is_local = url.scheme == "http" and url.port is None
                    yield url.netloc.lower() + ":80" * is_local


def _bounded(entries: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({each for each in entries if len(each) <= MAX_LENGTH})[:MAX_ENTRIES])


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _array(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _nothing(name: str) -> None:
    return None
