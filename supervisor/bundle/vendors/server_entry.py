"""Translate one server's entry, in any vendor's spelling, to a standard entry with variables.

A command, cwd or URL that refers to a variable can't be checked before the variable has a value.
So a stand-in is checked in its place here, and the real one at launch, by the same rules.
"""

import re
from typing import Any

import attrs

from supervisor.bundle.credentials import RESERVED_NAMES, is_credential
from supervisor.bundle.diagnostics import InvalidEntry, quote_some
from supervisor.bundle.mcp_config import ServerEntry
from supervisor.bundle.remote import RemoteServer, TransportType, parse_remote
from supervisor.bundle.stdio import StdioServer, parse_program, standard_command
from supervisor.bundle.variables import WORKSPACE, referenced_names, standard_placeholders
from supervisor.bundle.vendors.layouts import VendorLayout
from supervisor.bundle.vendors.options import (
    BUILTIN_DEFAULTS,
    VendorOptions,
    as_text,
    exposed_secrets,
    texts_of,
    variables_of,
)

# These bound how large an entry can grow when its references are filled in.
MAX_REFERENCES, MAX_DEFAULTS = 256, 32_768

_HTTP_TYPES = ("http", "streamable-http", "streamable_http", "streamableHttp")
_KNOWN_FIELDS = {
    *("type", "command", "args", "env", "cwd", "env_vars", "enabled", "disabled"),
    *("url", "httpUrl", "headers", "http_headers", "env_http_headers", "bearer_token_env_var"),
    *("name", "title", "description", "note"),
}
_BARE_REFERENCE = re.compile(r"\$([A-Za-z_][A-Za-z0-9_]*)")


def parse_server(
    name: str, entry: dict[str, Any], layout: VendorLayout, options: VendorOptions
) -> ServerEntry | InvalidEntry:
    entry = {field: value for field, value in entry.items() if value is not None}
    if entry.get("enabled") is False or entry.get("disabled") is True:
        return InvalidEntry("the plugin has turned it off", rule="server-disabled")
    transport = entry.get("type", "stdio" if "command" in entry else None)
    server: ServerEntry | InvalidEntry
    if transport == "stdio":
        server = _parse_program(name, entry, layout, options)
    elif transport in (None, "sse", *_HTTP_TYPES):
        server = _parse_remote(name, entry, layout)
    else:
        return InvalidEntry('its "type" is not supported; use "stdio", "http" or "sse"')
    if isinstance(server, InvalidEntry):
        return server
    if sum(text.count("${") for text in texts_of(server)) > MAX_REFERENCES:
        return InvalidEntry(f"it has over {MAX_REFERENCES} references to variables; remove some")
    variables = variables_of(server, options)
    references = (name for text in texts_of(server) for name in referenced_names(text))
    if sum(len(variables.defaults.get(name, "")) for name in references) > MAX_DEFAULTS:
        return InvalidEntry(f"its defaults come to over {MAX_DEFAULTS:,} characters; shorten them")
    return attrs.evolve(server, variables=variables)


def server_warnings(server: ServerEntry, entry: dict[str, Any]) -> dict[str, str]:
    """Return, by rule, how a server that loads will behave differently than in its own client."""
    warnings = {}
    if ignored := quote_some([field for field in entry if field not in _KNOWN_FIELDS], 4):
        remedy = "set tool rules, timeouts and headers in the config"
        warnings["server-field-ignored"] = f"{ignored} has no effect; {remedy}"
    if exposed := quote_some(exposed_secrets(server), 4):
        warnings["secret-exposed"] = (
            f"it wants {exposed} in its command line or URL, where no secret is put;"
            ' have it use "env" or "headers", or grant a value that may show with --env'
        )
    if isinstance(server, StdioServer):
        literals = {name: value for name, value in server.env.items() if "${" not in value}
        if credentials := [name for name in literals if is_credential(name, literals[name])]:
            warnings["secret-in-env"] = (
                f"{quote_some(credentials, 4)} looks like a credential, which anyone with the"
                " plugin can read; a secret granted under that name replaces it"
            )
        if entry.get("cwd") and server.cwd is None:
            warnings["cwd-changed"] = "it starts in the plugin's folder, not in the workspace"
    return warnings


def _parse_program(
    name: str, entry: dict[str, Any], layout: VendorLayout, options: VendorOptions
) -> StdioServer | InvalidEntry:
    command, cwd = _respell(entry.get("command")), _respell(entry.get("cwd"))
    args, env = entry.get("args", []), _respell_values(entry.get("env", {}), layout)
    fields: dict[str, Any] = {
        "command": standard_command(command) if isinstance(command, str) else command,
        "args": list(map(_respell, args)) if isinstance(args, list) else args,
        "env": _standard_env(env, layout, options) if isinstance(env, dict) else env,
    }
    if cwd and not (isinstance(cwd, str) and WORKSPACE in referenced_names(cwd)):
        is_bare = isinstance(cwd, str) and not cwd.startswith(("/", "./", "$", "~"))
        fields["cwd"] = f"./{cwd}" if is_bare else cwd
    deferred = {key: fields[key] for key in ("command", "cwd") if _has_variable(fields.get(key))}
    server = parse_program(name, fields | dict.fromkeys(deferred, "./stand-in"))
    return server if isinstance(server, InvalidEntry) else attrs.evolve(server, **deferred)


def _standard_env(env: dict[str, Any], layout: VendorLayout, options: VendorOptions) -> Any:
    """Add the options that the layout exports, and drop the variables that the launcher sets."""
    if layout.exports_options:
        env = {name: f"${{{name}}}" for name, option in options.items() if option.default} | env
    passed_on = [name for name in BUILTIN_DEFAULTS if env.get(name) == f"${{{name}}}"]
    return {name: value for name, value in env.items() if name not in (*RESERVED_NAMES, *passed_on)}


def _parse_remote(
    name: str, entry: dict[str, Any], layout: VendorLayout
) -> RemoteServer | InvalidEntry:
    url = _respell(entry.get("httpUrl", entry.get("url")))
    if not url:
        return InvalidEntry('it has no "command" and no "url"; fill one in')
    headers = _respell_values(entry.get("headers", entry.get("http_headers", {})), layout)
    if isinstance(headers, dict):
        if isinstance(from_env := entry.get("env_http_headers"), dict):
            headers |= {key: f"${{{var}:-}}" for key, var in from_env.items() if type(var) is str}
        if isinstance(token := entry.get("bearer_token_env_var"), str):
            headers["Authorization"] = f"Bearer ${{{token}}}"
        headers = {k: v.strip() if isinstance(v, str) else v for k, v in headers.items()}
    guessed = "sse" if "httpUrl" not in entry and re.search(r"/sse/?(\?|$)", str(url)) else "http"
    transport: TransportType = "sse" if entry.get("type", guessed) == "sse" else "streamable-http"
    checked_url = "https://stand-in" if _has_variable(url) else url
    server = parse_remote(name, transport, {"url": checked_url, "headers": headers})
    return server if isinstance(server, InvalidEntry) else attrs.evolve(server, url=url)


def _respell(value: Any) -> Any:
    """Make a scalar a string with the standard's placeholders. Leave others for the check."""
    text = as_text(value)
    return standard_placeholders(text) if isinstance(text, str) else text


def _respell_values(table: Any, layout: VendorLayout) -> Any:
    """Respell the values of `env` or `headers`, and drop those that are null."""
    if not isinstance(table, dict):
        return table
    values = {key: _respell(value) for key, value in table.items() if value is not None}
    for key, value in values.items():
        if layout.bare_references and isinstance(value, str):
            values[key] = _BARE_REFERENCE.sub(r"${\1}", value)
    return values


def _has_variable(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable() and any(referenced_names(value))
