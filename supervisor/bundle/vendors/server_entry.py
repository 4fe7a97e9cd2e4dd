"""One server, in any vendor's spelling, as a standard entry with its variables."""

import re
from collections.abc import Mapping
from typing import Any

import attrs

from supervisor.bundle.credentials import RESERVED_NAMES, is_credential
from supervisor.bundle.diagnostics import InvalidEntry, quote
from supervisor.bundle.remote import RemoteServer, TransportType, parse_remote
from supervisor.bundle.stdio import StdioServer, parse_program, standard_command
from supervisor.bundle.variables import WORKSPACE, referenced_names, standard_placeholders
from supervisor.bundle.vendors.layouts import VendorLayout
from supervisor.bundle.vendors.options import (
    BUILTIN_DEFAULTS,
    VendorOption,
    as_text,
    exposed_secrets,
    texts_of,
    variables_of,
)

# These bound what an entry can grow to.
MAX_REFERENCES, MAX_DEFAULTS = 256, 32_768

_HTTP = ("http", "streamable-http", "streamable_http", "streamableHttp")
_READ = {
    *("type", "command", "args", "env", "cwd", "env_vars", "enabled", "disabled"),
    *("url", "httpUrl", "headers", "http_headers", "env_http_headers", "bearer_token_env_var"),
    *("name", "title", "description", "note"),
}
_BARE = re.compile(r"\$([A-Za-z_][A-Za-z0-9_]*)")


def parse_server(
    name: str, entry: dict[str, Any], layout: VendorLayout, options: Mapping[str, VendorOption]
) -> StdioServer | RemoteServer | InvalidEntry:
    entry = {field: value for field, value in entry.items() if value is not None}
    if entry.get("enabled") is False or entry.get("disabled") is True:
        return InvalidEntry("the plugin has turned it off", rule="server-disabled")
    kind = entry.get("type", "stdio" if "command" in entry else None)
    server: StdioServer | RemoteServer | InvalidEntry
    if kind == "stdio":
        server = _program(name, entry, layout, options)
    elif kind in (None, "sse", *_HTTP):
        server = _remote(name, entry, layout)
    else:
        return InvalidEntry('its "type" is not supported; use "stdio", "http" or "sse"')
    if isinstance(server, InvalidEntry):
        return server
    if sum(text.count("${") for text in texts_of(server)) > MAX_REFERENCES:
        return InvalidEntry(f"it has over {MAX_REFERENCES} references to variables; remove some")
    variables = variables_of(server, options)
    used = (name for text in texts_of(server) for name in referenced_names(text))
    if sum(len(variables.defaults.get(name, "")) for name in used) > MAX_DEFAULTS:
        return InvalidEntry(f"its defaults come to over {MAX_DEFAULTS:,} characters; shorten them")
    return attrs.evolve(server, variables=variables)


def remarks(server: StdioServer | RemoteServer, entry: dict[str, Any]) -> dict[str, str]:
    """By rule, how a server that loads will differ from the same under its own client."""
    found = {}
    if ignored := [field for field in entry if field not in _READ]:
        found["server-field-ignored"] = (
            f"{_some(ignored)} has no effect; set tool rules, timeouts and headers in the config"
        )
    if exposed := exposed_secrets(server):
        found["secret-exposed"] = (
            f"it wants {_some(exposed)} in its command line or URL, where no secret is put;"
            ' have it use "env" or "headers", or grant a value that may show with --env'
        )
    if isinstance(server, StdioServer):
        literal = [k for k, v in server.env.items() if "${" not in v and is_credential(k, v)]
        if literal:
            found["secret-in-env"] = (
                f"{_some(literal)} looks like a credential, which anyone with the plugin can read;"
                " a secret granted under that name replaces it"
            )
        if entry.get("cwd") and server.cwd is None:
            found["cwd-changed"] = "it starts in the plugin's folder, not in the workspace"
    return found


def _program(
    name: str, entry: dict[str, Any], layout: VendorLayout, options: Mapping[str, VendorOption]
) -> StdioServer | InvalidEntry:
    command, args, cwd = _text(entry.get("command")), entry.get("args", []), _text(entry.get("cwd"))
    if isinstance(env := _values(entry.get("env", {}), layout), dict):
        if layout.exports_options:
            env = {key: f"${{{key}}}" for key, each in options.items() if each.default} | env
        for own in (
            *RESERVED_NAMES,
            *(each for each in BUILTIN_DEFAULTS if env.get(each) == f"${{{each}}}"),
        ):
            env.pop(own, None)
    fields: dict[str, Any] = {
        "command": standard_command(command) if isinstance(command, str) else command
    }
    fields |= {"args": list(map(_text, args)) if isinstance(args, list) else args, "env": env}
    if cwd and not (isinstance(cwd, str) and WORKSPACE in referenced_names(cwd)):
        is_bare = isinstance(cwd, str) and not cwd.startswith(("/", "./", "$", "~"))
        fields["cwd"] = f"./{cwd}" if is_bare else cwd
    # What depends on a grant is judged at launch, by the same rules.
    open_ended = {key: fields[key] for key in ("command", "cwd") if _is_open(fields.get(key))}
    server = parse_program(name, fields | dict.fromkeys(open_ended, "./later"))
    return server if isinstance(server, InvalidEntry) else attrs.evolve(server, **open_ended)


def _remote(name: str, entry: dict[str, Any], layout: VendorLayout) -> RemoteServer | InvalidEntry:
    url = _text(entry.get("httpUrl", entry.get("url")))
    if not url:
        return InvalidEntry('it has no "command" and no "url"; fill one in')
    headers = _values(entry.get("headers", entry.get("http_headers", {})), layout)
    if isinstance(headers, dict):
        if isinstance(named := entry.get("env_http_headers"), dict):
            headers |= {key: f"${{{each}:-}}" for key, each in named.items() if type(each) is str}
        if isinstance(token := entry.get("bearer_token_env_var"), str):
            headers["Authorization"] = f"Bearer ${{{token}}}"
        headers = {k: v.strip() if isinstance(v, str) else v for k, v in headers.items()}
    guessed = "sse" if "httpUrl" not in entry and re.search(r"/sse/?(\?|$)", str(url)) else "http"
    transport: TransportType = "sse" if entry.get("type", guessed) == "sse" else "streamable-http"
    judged = "https://later" if _is_open(url) else url
    server = parse_remote(name, transport, {"url": judged, "headers": headers})
    return server if isinstance(server, InvalidEntry) else attrs.evolve(server, url=url)


def _values(table: Any, layout: VendorLayout) -> Any:
    if not isinstance(table, dict):
        return table
    values = {key: _text(value) for key, value in table.items() if value is not None}
    if layout.bare_references:
        return {k: _BARE.sub(r"${\1}", v) if isinstance(v, str) else v for k, v in values.items()}
    return values


def _text(value: Any) -> Any:
    return standard_placeholders(value) if isinstance(value := as_text(value), str) else value


def _is_open(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable() and any(referenced_names(value))


def _some(names: list[str]) -> str:
    return ", ".join(map(quote, names[:4])) + ", ..." * (len(names) > 4)
