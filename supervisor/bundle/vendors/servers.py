"""Gather a vendor's servers, from its manifest and from the files that this names."""

from collections.abc import Iterator, Mapping
from typing import Any

from supervisor.bundle.containment import PathFailure, PluginFolder
from supervisor.bundle.diagnostics import LIMIT_RULE, Diagnostic, quote
from supervisor.bundle.documents import MalformedFile, parse_json
from supervisor.bundle.entries import EntryParser
from supervisor.bundle.limits import LoadLimits
from supervisor.bundle.mcp_config import McpConfig
from supervisor.bundle.remote import RemoteServer
from supervisor.bundle.stdio import StdioServer
from supervisor.bundle.vendors.manifest import SECTION, VendorManifest, inner_path, is_present
from supervisor.bundle.vendors.options import VendorOption
from supervisor.bundle.vendors.server_entry import parse_server, remarks

MAX_SOURCES = 16


def load_servers(
    folder: PluginFolder,
    definition: VendorManifest,
    options: Mapping[str, VendorOption],
    limits: LoadLimits,
) -> tuple[McpConfig, list[Diagnostic]]:
    """Of two servers with one name, the later counts."""
    found: list[Diagnostic] = []
    declared: dict[str, tuple[str, Any]] = {}
    for source in _sources(folder, definition, limits):
        if isinstance(source, Diagnostic):
            found.append(source)
        else:
            declared |= {name: (source[0], entry) for name, entry in source[1].items()}
    if len(declared) > limits.servers:
        message = f"Only the first {limits.servers:,} servers by name are read; split the plugin."
        found.append(definition.warning(LIMIT_RULE, message))
    servers: list[StdioServer | RemoteServer] = []
    for name in sorted(declared)[: limits.servers]:
        origin, entry = declared[name]
        loaded, faults = EntryParser("server", "7.2.2", "server-entry-invalid", origin).parse(
            {name: entry},
            lambda *each: parse_server(each[0], each[1], definition.layout, options),
            1,
        )
        servers += loaded
        found += faults
        for rule, remark in (remarks(loaded[0], entry) if loaded else {}).items():
            message = f"The server {quote(name)} loads, but {remark}."
            found.append(Diagnostic(SECTION, rule, origin, message))
    return McpConfig(tuple(servers), len(declared)), found


def _sources(
    folder: PluginFolder, definition: VendorManifest, limits: LoadLimits
) -> Iterator[tuple[str, dict[str, Any]] | Diagnostic]:
    sources = definition.listed("mcpServers")
    if len(sources) > MAX_SOURCES:
        message = f'Only the first {MAX_SOURCES} items of "mcpServers" are read; merge them.'
        yield definition.warning(LIMIT_RULE, message)
    sources = sources[:MAX_SOURCES]
    if not definition.replaces("mcpServers"):
        present = [path for path in definition.layout.mcp_files if is_present(folder, path)]
        sources = [path for path in present[:1] if path not in map(inner_path, sources)] + sources
    left = limits.file_bytes  # For all files together, as the standard layout has one.
    for source in sources:
        if isinstance(source, dict):
            yield _table(definition.origin, source)
        elif (path := inner_path(source)) is None:
            message = '"mcpServers" takes servers by name, or the path of a file inside the plugin.'
            yield definition.warning("path-invalid", message)
        elif path.endswith((".mcpb", ".dxt")):
            message = f"The bundle {quote(path)} is not run; unpack it and declare its server."
            yield definition.warning("component-not-run", message)
        elif isinstance(data := folder.read(path, limits.file_bytes), PathFailure):
            yield data.diagnostic("7.2.2", "mcp-config-invalid", path)
        elif (left := left - len(data)) < 0:
            message = f"The files of servers pass {limits.file_bytes:,} bytes; shorten them."
            yield Diagnostic(SECTION, LIMIT_RULE, path, message)
        else:
            yield _table(path, parse_json(data, limits.nesting))


def _table(origin: str, document: Any) -> tuple[str, dict[str, Any]] | Diagnostic:
    if isinstance(document, dict):
        bare = {name: entry for name, entry in document.items() if name != "$schema"}
        document = document.get("mcpServers", document.get("mcp_servers", bare))
    if isinstance(document, dict):
        return origin, document
    why = document.reason if isinstance(document, MalformedFile) else "must hold servers by name"
    return Diagnostic("7.2.2", "mcp-config-invalid", origin, f"{origin} {why}.")
