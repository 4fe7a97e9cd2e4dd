"""Load `mcp.json`. An error at its top level skips all servers, one in an entry only that one."""

import re
from functools import partial
from typing import Any

from msgspec import Struct

from supervisor.bundle.containment import BadFile, PluginFolder
from supervisor.bundle.diagnostics import Diagnostic, InvalidEntry, quote
from supervisor.bundle.documents import parse_json
from supervisor.bundle.entries import EntryParser
from supervisor.bundle.remote import RemoteServer, parse_remote
from supervisor.bundle.stdio import StdioServer, parse_stdio, parse_with_placeholders

ORIGIN = "mcp.json"
SCHEMA = "https://agent-plugins.org/schemas/1.0.0/mcp.schema.json"

_ANY_VERSION = re.compile(r"https://agent-plugins\.org/schemas/([^/]+)/mcp\.schema\.json")

ServerEntry = StdioServer | RemoteServer


class McpConfig(Struct, frozen=True):
    """A plugin's valid servers, with diagnostics. `declared` also counts the invalid entries."""

    diagnostics: list[Diagnostic]
    servers: tuple[ServerEntry, ...] = ()
    declared: int = 0


def load_mcp_config(folder: PluginFolder, has_placeholders: bool = False) -> McpConfig:
    if isinstance(data := folder.read(ORIGIN), BadFile):
        return McpConfig(data.component_diagnostics("7.2.2", "mcp-config-invalid", ORIGIN))
    document = parse_json(data, folder.limits.nesting)
    if error := _top_level_error(document):
        return McpConfig([error])
    parser = EntryParser("server", "7.2.2", "server-entry-invalid", ORIGIN)
    entries = document["mcpServers"]
    parse_entry = partial(_parse_server, has_placeholders=has_placeholders)
    servers, diagnostics = parser.parse(entries, parse_entry, folder.limits.servers)
    return McpConfig(diagnostics, servers, declared=len(entries))


def _top_level_error(document: object) -> Diagnostic | None:
    if isinstance(document, BadFile):
        return _skip_all(f"mcp.json {document.reason}")
    if not isinstance(document, dict):
        return _skip_all('make mcp.json an object with "$schema" and "mcpServers"')
    if (schema := document.get("$schema")) != SCHEMA:
        remedy = f'set "$schema" to "{SCHEMA}"'
        if isinstance(schema, str) and (version := _ANY_VERSION.fullmatch(schema)):
            reason = f"mcp.json is for version {quote(version[1])}, plugin.json for 1.0.0; {remedy}"
            return _skip_all(reason, "10.1", "mcp-config-version-mismatch")
        return _skip_all(remedy)
    if not isinstance(document.get("mcpServers"), dict):
        return _skip_all('put the servers in an object named "mcpServers"')
    for field in document:
        if field not in ("$schema", "mcpServers"):
            return _skip_all(f'remove {quote(field)}; only "$schema" and "mcpServers" are allowed')
    return None


def _skip_all(reason: str, section: str = "7.2.2", rule: str = "mcp-config-invalid") -> Diagnostic:
    return Diagnostic(section, rule, ORIGIN, f"No server is loaded: {reason}.")


def _parse_server(
    name: str, entry: dict[str, Any], has_placeholders: bool
) -> ServerEntry | InvalidEntry:
    transport: Any = entry.get("type")
    fields = {field: value for field, value in entry.items() if field != "type"}
    if transport == "stdio":
        return (parse_with_placeholders if has_placeholders else parse_stdio)(name, fields)
    if transport in ("streamable-http", "sse"):
        return parse_remote(name, transport, fields)
    if transport == "http":
        return InvalidEntry('"http" is not a transport; set "type" to "streamable-http"')
    return InvalidEntry('set "type" to "stdio", "streamable-http" or "sse"')
