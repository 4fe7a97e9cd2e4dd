"""Read a client's table of servers, and each of its entries as a `BareServer`."""

import os
import re
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from supervisor.importer import documents
from supervisor.importer.client_rules import ClientRules
from supervisor.importer.documents import MAX_USER_FILE_BYTES, lookup
from supervisor.importer.locations import ConfigLocation
from supervisor.importer.references import ReferenceExpander
from supervisor.importer.values import BareServer, CannotImportError, RedactedStruct
from supervisor.launch.containment import is_within
from supervisor.settings import MIB, ToolRules

MAX_SERVERS = 200
MAX_ENTRY_BYTES = 128 * 1024

_CLIENT_BY_TABLE_PATH = {("mcpServers",): "", ("servers",): "vscode", ("mcp", "servers"): "vscode"}
_IS_SSE = {"": None, "stdio": None, "sse": True, "http": False, "streamablehttp": False}
_IGNORED = {"description", "trust", "autoApprove", "alwaysAllow", "required", "gallery", "version"}

Scalar = str | int | float | bool | None


class _CodexToolSettings(Struct):
    """What Codex's file says about one tool."""

    approval_mode: str = ""


class _ClientEntry(Struct):
    """One server's entry, with the keys of all the clients, which do not clash."""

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


class ServerTable(RedactedStruct, frozen=True):
    """One table of servers in a client's file.

    path       the keys that lead to the table in its file
    entries    its entries as they were written
    servers    for each entry, the server or the reason why it cannot be imported
    elsewhere  the name and project of each server that the file has for another project
    """

    location: ConfigLocation
    path: tuple[str, ...]
    entries: dict[str, Any]
    servers: dict[str, BareServer | str]
    elsewhere: list[tuple[str, str]]


def read_file(location: ConfigLocation) -> documents.ClientFile:
    """Read a location's file. An untrusted one must lie in its project, and be small."""
    real_path = os.path.realpath(location.file)
    if location.is_untrusted and not is_within(real_path, location.project or ""):
        raise CannotImportError(f"{location.file} is a symlink that leads out of its project")
    return documents.read(location.file, MIB if location.is_untrusted else MAX_USER_FILE_BYTES)


def read_table(location: ConfigLocation, here: str) -> ServerTable:
    """Read a location's table. Raises `CannotImportError` only if the whole file is unusable."""
    document = documents.parse(read_file(location).text, location.file)
    if location.file.endswith(".toml"):
        path: tuple[str, ...] = ("mcp_servers",)
        location = replace(location, client="codex")
    elif location.scope == "local":
        path = ("projects", location.project or "", "mcpServers")
    else:
        present = (keys for keys in _CLIENT_BY_TABLE_PATH if lookup(document, *keys))
        path = next(present, ("mcpServers",))
        location = replace(location, client=location.client or _CLIENT_BY_TABLE_PATH[path])
    entries = lookup(document, *path) or {}
    if not isinstance(entries, dict) or len(entries) > MAX_SERVERS:
        problem = f"{path[-1]} must map up to {MAX_SERVERS} names to servers"
        raise CannotImportError(f"{location.file}: {problem}")
    table = ServerTable(location, path, entries, servers={}, elsewhere=[])
    if location.scope == "local" and isinstance(projects := document.get("projects"), dict):
        for project in sorted(projects.keys() - {location.project}):
            if isinstance(names := lookup(projects, project, "mcpServers"), dict):
                table.elsewhere.extend((name, project) for name in names)
    if entries:
        rules = ClientRules(location, document, here)
        references = ReferenceExpander(location, lookup(document, *path[:-1], "inputs"), here)
        for name, entry in entries.items():
            try:
                table.servers[name] = _read_server(name, entry, location, rules, references)
            except CannotImportError as error:
                table.servers[name] = str(error)
    return table


def _read_server(
    name: str, raw: Any, location: ConfigLocation, rules: ClientRules, refs: ReferenceExpander
) -> BareServer:
    try:
        if len(msgspec.json.encode([name, raw])) > MAX_ENTRY_BYTES:
            raise CannotImportError(f"its entry is larger than {MAX_ENTRY_BYTES // 1024} KiB")
        given = {k: v for k, v in raw.items() if v is not None} if isinstance(raw, dict) else raw
        entry = msgspec.convert(given, _ClientEntry)
    except msgspec.ValidationError as error:
        raise CannotImportError(f"its entry is malformed: {error}") from None
    except (ValueError, OverflowError, RecursionError):
        raise CannotImportError("its entry is nested too deeply, or is not valid Unicode") from None
    if entry.disabled or not entry.enabled or rules.is_disabled(name):
        raise CannotImportError("it is disabled")
    transport = re.sub("[-_]", "", entry.type.lower())
    if transport not in _IS_SSE:
        raise CannotImportError("its type is none of stdio, http and sse")
    if bool(entry.command) == bool(url := entry.httpUrl or entry.url):
        raise CannotImportError("it needs a command or a URL, and not both")
    if entry.headersHelper:
        raise CannotImportError("its headersHelper would have to run outside the sandbox")
    unknown = [key for key in raw if key not in (*entry.__struct_fields__, *_IGNORED)]
    notes = [f"its key {key[:40]} is not carried over" for key in unknown[:10]]
    env = _env(entry, refs, notes)
    argv = [entry.command, *map(str, entry.args or ())] if entry.command else []
    # mcp-remote fills its arguments from its own variables, and so does a shell.
    argv = [refs.fill(word, notes, env=env) for word in argv]
    url = refs.fill_fixed(url, notes)
    sse = False if entry.httpUrl else _IS_SSE[transport]
    if sse is None and location.client == "gemini" and "/mcp" not in url.partition("//")[2]:
        sse = True
    return BareServer(
        name=name,
        argv=tuple(argv),
        url=url,
        sse=sse,
        env=env,
        headers=_headers(entry, refs, notes),
        cwd=refs.fill(entry.cwd or "", notes) or None,
        project=location.project,
        is_untrusted=location.is_untrusted,
        tools=_tool_rules(name, entry, rules),
        timeouts={
            "call_timeout": entry.tool_timeout_sec or entry.timeout / 1000,
            "start_timeout": entry.startup_timeout_sec or entry.startup_timeout_ms / 1000,
        },
        notes=tuple(notes),
    )


def _env(entry: _ClientEntry, refs: ReferenceExpander, notes: list[str]) -> dict[str, str]:
    env = refs.read_env_file(refs.fill_fixed(entry.envFile, notes)) if entry.envFile else {}
    for passed in entry.env_vars:
        key = passed if isinstance(passed, str) else passed.get("name", "")
        if value := refs.variable(key, default="", notes=notes):
            env[key] = value
    for key, scalar in (entry.env or {}).items():
        if scalar is not None:
            text = scalar if isinstance(scalar, str) else str(scalar).lower()
            env[key] = refs.fill(text, notes, key)
    return env


def _headers(entry: _ClientEntry, refs: ReferenceExpander, notes: list[str]) -> dict[str, str]:
    written = {**entry.http_headers, **(entry.headers or {})}
    if entry.bearer_token:
        written["Authorization"] = f"Bearer {entry.bearer_token}"
    headers = {key: refs.fill_fixed(value, notes, key) for key, value in written.items()}
    for key, variable in entry.env_http_headers.items():
        headers[key] = refs.secret(variable)
    if entry.bearer_token_env_var:
        headers["Authorization"] = f"Bearer {refs.secret(entry.bearer_token_env_var)}"
    return headers


def _tool_rules(name: str, entry: _ClientEntry, rules: ClientRules) -> ToolRules:
    modes = {"*": entry.default_tools_approval_mode}
    lists = [entry.includeTools, entry.enabled_tools]
    if isinstance(entry.tools, dict):
        modes |= {tool: settings.approval_mode for tool, settings in entry.tools.items()}
    else:
        lists.append(entry.tools)
    allow = next((tuple(names) for names in lists if names is not None), None)
    ask = [tool for tool, mode in modes.items() if mode == "prompt"] + rules.tools("ask", name)
    deny = [*entry.excludeTools, *entry.disabled_tools, *entry.disabledTools]
    return ToolRules(allow=allow, ask=tuple(ask), deny=(*deny, *rules.tools("deny", name)))
