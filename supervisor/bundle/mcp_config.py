"""`mcp.json`: a fault at its top level turns MCP off, a fault in an entry skips that server."""

import re
from typing import Any

from msgspec import Struct

from supervisor.bundle.containment import PathFailure, PluginFolder
from supervisor.bundle.diagnostics import Diagnostic, InvalidEntry, quote
from supervisor.bundle.documents import MalformedFile, parse_json
from supervisor.bundle.entries import EntryParser
from supervisor.bundle.limits import LoadLimits
from supervisor.bundle.remote import RemoteServer, parse_remote
from supervisor.bundle.stdio import StdioServer, parse_stdio

ORIGIN = "mcp.json"
SCHEMA = "https://agent-plugins.org/schemas/1.0.0/mcp.schema.json"

_ANY_VERSION = re.compile(r"https://agent-plugins\.org/schemas/([^/]+)/mcp\.schema\.json")
_SERVERS = EntryParser("server", "7.2.2", "server-entry-invalid", ORIGIN)


class McpConfig(Struct, frozen=True):
    servers: tuple[StdioServer | RemoteServer, ...] = ()
    declared: int = 0


def load_mcp_config(folder: PluginFolder, limits: LoadLimits) -> tuple[McpConfig, list[Diagnostic]]:
    data = folder.read(ORIGIN, limits.file_bytes)
    if isinstance(data, PathFailure):
        return McpConfig(), data.at_location("7.2.2", "mcp-config-invalid", ORIGIN)
    document = parse_json(data, limits.nesting)
    if fault := _document_fault(document):
        return McpConfig(), [fault]
    entries = document["mcpServers"]
    servers, found = _SERVERS.parse(entries, _parse_server, limits.servers)
    return McpConfig(servers, len(entries)), found


def _document_fault(document: object) -> Diagnostic | None:
    if isinstance(document, MalformedFile):
        return _off(f"mcp.json {document.reason}")
    if not isinstance(document, dict):
        return _off('make mcp.json an object with "$schema" and "mcpServers"')
    if (schema := document.get("$schema")) != SCHEMA:
        remedy = f'set "$schema" to "{SCHEMA}"'
        if isinstance(schema, str) and (other := _ANY_VERSION.fullmatch(schema)):
            problem = f"mcp.json is for version {quote(other[1])}, plugin.json for 1.0.0; {remedy}"
            return _off(problem, "10.1", "mcp-config-version-mismatch")
        return _off(remedy)
    if not isinstance(document.get("mcpServers"), dict):
        return _off('put the servers in an object named "mcpServers"')
    for field in document:
        if field not in ("$schema", "mcpServers"):
            return _off(f'remove {quote(field)}; only "$schema" and "mcpServers" are allowed')
    return None


def _off(problem: str, section: str = "7.2.2", rule: str = "mcp-config-invalid") -> Diagnostic:
    return Diagnostic(section, rule, ORIGIN, f"No server is loaded: {problem}.")


def _parse_server(name: str, entry: dict[str, Any]) -> StdioServer | RemoteServer | InvalidEntry:
    transport: Any = entry.get("type")
    fields = {field: value for field, value in entry.items() if field != "type"}
    if transport == "stdio":
        return parse_stdio(name, fields)
    if transport in ("streamable-http", "sse"):
        return parse_remote(name, transport, fields)
    if transport == "http":
        return InvalidEntry('"http" is not a transport; set "type" to "streamable-http"')
    return InvalidEntry('set "type" to "stdio", "streamable-http" or "sse"')
