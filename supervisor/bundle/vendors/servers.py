"""Load a vendor's MCP servers, from its manifest and from the files that the manifest names."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from supervisor.bundle.containment import PathFailure, PluginFolder
from supervisor.bundle.diagnostics import LIMIT_RULE, Diagnostic, quote
from supervisor.bundle.documents import MalformedFile, parse_json
from supervisor.bundle.entries import EntryParser
from supervisor.bundle.limits import LoadLimits
from supervisor.bundle.mcp_config import McpConfig
from supervisor.bundle.vendors.manifest import SECTION, VendorManifest, inner_path
from supervisor.bundle.vendors.options import VendorOptions
from supervisor.bundle.vendors.server_entry import parse_server, server_warnings

MAX_SOURCES = 16

# By a server's name: the file that declares it, and its entry there.
_Declarations = dict[str, tuple[str, Any]]


def load_vendor_servers(
    folder: PluginFolder, manifest: VendorManifest, options: VendorOptions, limits: LoadLimits
) -> McpConfig:
    """Load the servers of all sources. Of two servers with one name, the later counts."""
    servers, diagnostics = [], []
    declared: _Declarations = {}
    for source in _read_sources(folder, manifest, limits):
        if isinstance(source, Diagnostic):
            diagnostics.append(source)
        else:
            declared |= source
    if len(declared) > limits.servers:
        message = f"Only the first {limits.servers:,} servers by name are read; split the plugin."
        diagnostics.append(manifest.warning(LIMIT_RULE, message))
    parse_entry = partial(parse_server, layout=manifest.layout, options=options)
    for name in sorted(declared)[: limits.servers]:
        origin, entry = declared[name]
        parser = EntryParser("server", "7.2.2", "server-entry-invalid", origin)
        valid, errors = parser.parse({name: entry}, parse_entry, limit=1)
        diagnostics += errors
        for server in valid:
            servers.append(server)
            for rule, warning in server_warnings(server, entry).items():
                message = f"The server {quote(name)} loads, but {warning}."
                diagnostics.append(Diagnostic(SECTION, rule, origin, message))
    return McpConfig(diagnostics, tuple(servers), declared=len(declared))


def _read_sources(
    folder: PluginFolder, manifest: VendorManifest, limits: LoadLimits
) -> Iterator[_Declarations | Diagnostic]:
    """Read the layout's default file, and then each item of "mcpServers": a table, or a path.

    All the files share one limit on bytes, since the standard layout has only one file.
    """
    sources = manifest.items("mcpServers")[:MAX_SOURCES]
    if len(manifest.items("mcpServers")) > MAX_SOURCES:
        message = f'Only the first {MAX_SOURCES} items of "mcpServers" are read; merge them.'
        yield manifest.warning(LIMIT_RULE, message)
    if not manifest.replaces_default("mcpServers"):
        default = next(filter(folder.has, manifest.layout.mcp_files), None)
        if default and default not in map(inner_path, sources):
            sources.insert(0, default)
    bytes_left = limits.file_bytes
    for source in sources:
        if isinstance(source, dict):
            yield _declarations(manifest.origin, source)
        elif (path := inner_path(source)) is None:
            message = '"mcpServers" takes servers by name, or the path of a file inside the plugin.'
            yield manifest.warning("path-invalid", message)
        elif path.endswith((".mcpb", ".dxt")):
            message = f"The bundle {quote(path)} is not run; unpack it and declare its server."
            yield manifest.warning("component-not-run", message)
        elif isinstance(data := folder.read(path, limits.file_bytes), PathFailure):
            yield data.diagnostic("7.2.2", "mcp-config-invalid", path)
        elif (bytes_left := bytes_left - len(data)) < 0:
            message = f"The files of servers pass {limits.file_bytes:,} bytes; shorten them."
            yield Diagnostic(SECTION, LIMIT_RULE, path, message)
        else:
            yield _declarations(path, parse_json(data, limits.nesting))


def _declarations(origin: str, table: Any) -> _Declarations | Diagnostic:
    """Take the servers from a table, which may or may not wrap them in "mcpServers"."""
    if isinstance(table, dict):
        unwrapped = {name: entry for name, entry in table.items() if name != "$schema"}
        table = table.get("mcpServers", table.get("mcp_servers", unwrapped))
    if isinstance(table, dict):
        return {name: (origin, entry) for name, entry in table.items()}
    reason = table.reason if isinstance(table, MalformedFile) else "must hold servers by name"
    return Diagnostic("7.2.2", "mcp-config-invalid", origin, f"{origin} {reason}.")
