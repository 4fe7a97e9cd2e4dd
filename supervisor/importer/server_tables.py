"""A source's table of servers, and each entry of it as a `BareServer`."""

import os
import re
from typing import Any

import msgspec
from attrs import evolve, field, frozen
from msgspec import Struct

from supervisor.bundle.limits import MIB
from supervisor.importer import documents
from supervisor.importer.client_rules import ClientRules
from supervisor.importer.documents import MAX_USER_FILE_BYTES, lookup
from supervisor.importer.env_file import read_env_file
from supervisor.importer.locations import ConfigLocation
from supervisor.importer.references import ReferenceExpander
from supervisor.importer.values import BareServer, CannotImportError
from supervisor.launch.containment import is_within
from supervisor.settings import ToolRules

MAX_SERVERS = 200
MAX_ENTRY_BYTES = 128 * 1024

_TABLES = {("mcpServers",): "", ("servers",): "vscode", ("mcp", "servers"): "vscode"}
_TRANSPORTS = {"": None, "stdio": None, "sse": True, "http": False, "streamablehttp": False}
_HARMLESS = {"description", "trust", "autoApprove", "alwaysAllow", "required", "gallery", "version"}

Scalar = str | int | float | bool | None


class _CodexToolSettings(Struct):
    approval_mode: str = ""


class _ClientEntry(Struct):
    """The keys of all the clients, which do not clash."""

    type: str = ""
    command: str = ""
    args: list[str | int | float] | None = None
    env: dict[str, Scalar] | None = None
    envFile: str = ""
    env_vars: list[str | dict[str, str]] = []
    cwd: str | None = None
    url: str = ""
    httpUrl: str = ""
    headers: dict[str, str] | None = None
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}
    bearer_token: str = ""
    bearer_token_env_var: str = ""
    headersHelper: str = ""
    disabled: bool = False
    enabled: bool = True
    includeTools: list[str] | None = None
    enabled_tools: list[str] | None = None
    excludeTools: list[str] = []
    disabled_tools: list[str] = []
    disabledTools: list[str] = []
    tools: dict[str, _CodexToolSettings] | list[str] = {}
    default_tools_approval_mode: str = ""
    timeout: float = 0
    tool_timeout_sec: float = 0
    startup_timeout_sec: float = 0
    startup_timeout_ms: float = 0


@frozen
class ServerTable:
    source: ConfigLocation
    # The keys that lead to it in its file.
    path: tuple[str, ...]
    entries: dict[str, Any] = field(repr=False)
    # For each entry, the server or the reason why it is none.
    servers: dict[str, BareServer | str] = field(factory=dict)
    # The names and projects of the servers that the file has for other projects.
    elsewhere: list[tuple[str, str]] = field(factory=list)


def read_file(source: ConfigLocation) -> documents.ClientFile:
    if source.foreign and not is_within(os.path.realpath(source.file), source.project or ""):
        raise CannotImportError(f"{source.file} is a symlink that leads out of its project")
    return documents.read(source.file, MIB if source.foreign else MAX_USER_FILE_BYTES)


def read_table(source: ConfigLocation, here: str) -> ServerTable:
    """Raises `CannotImportError` for a fault of the whole file."""
    document = documents.parse(read_file(source).text, source.file)
    if source.file.endswith(".toml"):
        path: tuple[str, ...] = ("mcp_servers",)
        source = evolve(source, client="codex")
    elif source.scope == "local":
        path = ("projects", source.project or "", "mcpServers")
    else:
        path = next((keys for keys in _TABLES if lookup(document, *keys)), ("mcpServers",))
        source = evolve(source, client=source.client or _TABLES[path])
    entries = lookup(document, *path) or {}
    if not isinstance(entries, dict) or len(entries) > MAX_SERVERS:
        raise CannotImportError(
            f"{source.file}: {path[-1]} must map up to {MAX_SERVERS} names to servers"
        )
    table = ServerTable(source, path, entries)
    if source.scope == "local" and isinstance(projects := document.get("projects"), dict):
        for project in sorted(projects.keys() - {source.project}):
            if isinstance(names := lookup(projects, project, "mcpServers"), dict):
                table.elsewhere.extend((name, project) for name in names)
    if entries:
        switches = ClientRules(source, document, here)
        references = ReferenceExpander(source, lookup(document, *path[:-1], "inputs"), here)
        for name, entry in entries.items():
            try:
                table.servers[name] = _server(name, entry, source, switches, references)
            except CannotImportError as unfit:
                table.servers[name] = str(unfit)
    return table


def _server(
    name: str, raw: Any, source: ConfigLocation, switches: ClientRules, refs: ReferenceExpander
) -> BareServer:
    try:
        if len(msgspec.json.encode([name, raw])) > MAX_ENTRY_BYTES:
            raise CannotImportError(f"its entry is larger than {MAX_ENTRY_BYTES // 1024} KiB")
        given = {k: v for k, v in raw.items() if v is not None} if isinstance(raw, dict) else raw
        entry = msgspec.convert(given, _ClientEntry)
    except msgspec.ValidationError as fault:
        raise CannotImportError(f"its entry is malformed: {fault}") from None
    except (ValueError, OverflowError, RecursionError):
        raise CannotImportError("its entry is nested too deeply, or is not valid Unicode") from None
    if entry.disabled or not entry.enabled or switches.is_off(name):
        raise CannotImportError("it is disabled")
    transport = re.sub("[-_]", "", entry.type.lower())
    if transport not in _TRANSPORTS:
        raise CannotImportError("its type is none of stdio, http and sse")
    if bool(entry.command) == bool(url := entry.httpUrl or entry.url):
        raise CannotImportError("it needs a command or a URL, and not both")
    if entry.headersHelper:
        raise CannotImportError("its headersHelper would have to run outside the sandbox")
    notes = [
        f"its key {key[:40]} is not carried over"
        for key in raw
        if key not in _ClientEntry.__struct_fields__ and key not in _HARMLESS
    ][:10]
    env_file = refs.fill(entry.envFile, notes)
    env = read_env_file(env_file, source, refs.budget) if entry.envFile else {}
    for passed in entry.env_vars:
        key = passed if isinstance(passed, str) else passed.get("name", "")
        env |= {key: value} if (value := refs.variable(key, "", notes)) else {}
    for key, scalar in (entry.env or {}).items():
        if scalar is not None:
            text = scalar if isinstance(scalar, str) else str(scalar).lower()
            env[key] = refs.fill(text, notes, key)
    argv = [entry.command, *map(str, entry.args or ())] if entry.command else []
    # mcp-remote fills its arguments from its own variables, and so does a shell.
    argv = [refs.fill(word, notes, own=env) for word in argv]
    url, sse = refs.fill(url, notes), False if entry.httpUrl else _TRANSPORTS[transport]
    if sse is None and source.client == "gemini" and "/mcp" not in url.partition("//")[2]:
        sse = True
    return BareServer(
        name=name,
        argv=tuple(argv),
        url=url,
        sse=sse,
        env=env,
        headers=_headers(entry, refs, notes),
        cwd=refs.fill(entry.cwd or "", notes) or None,
        project=source.project,
        foreign=source.foreign,
        tools=_tools(name, entry, switches),
        timeouts=_timeouts(entry),
        notes=tuple(notes),
    )


def _headers(entry: _ClientEntry, refs: ReferenceExpander, notes: list[str]) -> dict[str, str]:
    written = {**entry.http_headers, **(entry.headers or {})}
    if entry.bearer_token:
        written["Authorization"] = f"Bearer {entry.bearer_token}"
    headers = {key: refs.fill(value, notes, key) for key, value in written.items()}
    for key, variable in entry.env_http_headers.items():
        headers[key] = refs.secret(variable)
    if entry.bearer_token_env_var:
        headers["Authorization"] = f"Bearer {refs.secret(entry.bearer_token_env_var)}"
    return headers


def _tools(name: str, entry: _ClientEntry, switches: ClientRules) -> ToolRules:
    modes = {"*": entry.default_tools_approval_mode}
    lists = [entry.includeTools, entry.enabled_tools]
    if isinstance(entry.tools, dict):
        modes |= {tool: each.approval_mode for tool, each in entry.tools.items()}
    else:
        lists.append(entry.tools)
    allow = next((tuple(each) for each in lists if each is not None), None)
    ask = [tool for tool, mode in modes.items() if mode == "prompt"] + switches.tools("ask", name)
    deny = [*entry.excludeTools, *entry.disabled_tools, *entry.disabledTools]
    return ToolRules(allow, tuple(ask), (*deny, *switches.tools("deny", name)))


def _timeouts(entry: _ClientEntry) -> dict[str, float]:
    return {
        "call_timeout": entry.tool_timeout_sec or entry.timeout / 1000,
        "start_timeout": entry.startup_timeout_sec or entry.startup_timeout_ms / 1000,
    }
