"""Read each client's rules, which it keeps apart from its servers' entries, as `ClientRules`.

A file that cannot be read raises `CannotImportError`, since a rule in it would be lost.
"""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from supervisor.importer import locations
from supervisor.importer.client_rules import ClientRule, ClientRules
from supervisor.importer.documents import (
    MAX_USER_FILE_BYTES,
    load,
    lookup,
    members_at,
    parse,
    read,
    strings_at,
    tables_at,
)
from supervisor.importer.locations import ConfigLocation

CLAUDE_MANAGED_FOLDER = "/etc/claude-code"
GEMINI_SYSTEM_FOLDER = "/etc/gemini-cli"

# Gemini's `tools.exclude` takes the names of its own tools, and the short names of servers' tools.
_GEMINI_OWN_TOOL = re.compile(
    r"(run_shell_command|(read|write)_file|read_many_files|list_directory|glob|replace|grep_search"
    r"|search_file_content|web_fetch|google_web_search|save_memory|write_todos|ask_user"
    r"|activate_skill|[A-Z]\w*Tool)(\(.*)?"
)
_GEMINI_ACTIONS: dict[str, Any] = {"allow": "allow", "ask_user": "ask", "deny": "deny"}
# Any other key of a policy's rule, such as argsPattern or modes, is taken to be a condition.
_GEMINI_PLAIN_KEYS = ("toolName", "mcpName", "decision", "priority", "denyMessage", "deny_message")
_ZED_ACTIONS: dict[str, Any] = {"confirm": "ask", "deny": "deny"}

Document = dict[str, Any]


def read_rules(location: ConfigLocation, document: Document, here: str) -> ClientRules:
    """The rules for the servers at `location`, whose file holds `document`."""
    found = ClientRules(location.client)
    project = location.project or here
    match location.client:
        case "claude-code":
            _read_claude(found, location, document, project)
        case "cursor":
            _read_cursor(found, location, project)
        case "vscode":
            for _, file in locations.user_files("vscode"):
                found.rules += _vscode_rules(load(file))
            in_project = _vscode_rules(load(f"{project}/.vscode/settings.json"))
            found.rules += _of_project(in_project, project, location)
        case "windsurf":  # Its newer agent, Devin, writes rules as Claude Code does.
            found.rules += _claude_rules(
                [load(f"{locations.config_home()}/devin/config.json")], location
            )
        case "codex":
            found.call_timeout = 60
        case "gemini":
            _read_gemini(found, location, project)
        case "opencode" | "zed":
            _read_settings_files(found, location, document, project)
    return found


def _of_project(
    rules: Iterable[ClientRule], project: str, location: ConfigLocation
) -> list[ClientRule]:
    """A project's rules. For a server that other projects have too, they hold only there."""
    if location.project or project == locations.home():
        return list(rules)
    return [replace(rule, condition=rule.condition or f"in {project}") for rule in rules]


def _seconds(milliseconds: object) -> float:
    return float(str(milliseconds)) / 1000 if re.fullmatch(r"\d{1,12}", str(milliseconds)) else 0


def _read_claude(
    found: ClientRules, location: ConfigLocation, document: Document, project: str
) -> None:
    if location.file != locations.claude_file():
        document = load(locations.claude_file(), MAX_USER_FILE_BYTES)
    managed = glob.glob(f"{CLAUDE_MANAGED_FOLDER}/managed-settings.d/*.json")
    managed.append(f"{CLAUDE_MANAGED_FOLDER}/managed-settings.json")
    general = [load(file) for file in (f"{locations.claude_folder()}/settings.json", *managed)]
    found.rules += _claude_rules(general, location)
    others = [] if location.project else list(members_at(document, "projects"))
    for folder in dict.fromkeys([project, *others]):
        settings = [load(f"{folder}/.claude/settings{kind}.json") for kind in ("", ".local")]
        settings.append(lookup(document, "projects", folder))
        found.rules += _of_project(_claude_rules(settings, location), folder, location)
        if folder == project:
            off = strings_at(settings, "disabledMcpServers")
            found.rules += [ClientRule("deny", server=name) for name in off]
            general += settings
    if any(isinstance(lookup(each, "allowedMcpServers"), list) for each in general):
        found.allowed = list(map(_claude_server, tables_at(general, "allowedMcpServers")))
    limits = [os.environ, *(members_at(each, "env") for each in general)]
    found.call_timeout = max(_seconds(each.get("MCP_TOOL_TIMEOUT")) for each in limits)


def _claude_rules(settings: list[Document], location: ConfigLocation) -> Iterator[ClientRule]:
    off = strings_at(settings, "disabledMcpServers")
    if location.scope == "project":
        off += strings_at(settings, "disabledMcpjsonServers")
    yield from (ClientRule("deny", server=name) for name in off)
    yield from map(_claude_server, tables_at(settings, "deniedMcpServers"))
    for action in ("deny", "ask"):
        for rule in strings_at(settings, "permissions", action):
            if rule.startswith("mcp__"):
                name, has_arguments, _ = rule.removeprefix("mcp__").partition("(")
                server, _, tool = name.partition("__")
                condition = "for some arguments" if has_arguments else ""
                yield ClientRule(action, tool or "*", server, condition=condition)
    for event in ("PreToolUse", "PermissionRequest"):
        for hook in tables_at(settings, "hooks", event):
            matcher = str(hook.get("matcher"))[:1000]
            for server in re.findall(r"mcp__([\w-]+?)(?:__|(?![\w-]))", matcher):
                yield ClientRule("deny", server=server, condition=f"if its {event} hook says so")


def _claude_server(item: Document) -> ClientRule:
    """An item of `deniedMcpServers` or `allowedMcpServers`."""
    if command := strings_at([item], "serverCommand"):
        return ClientRule("deny", argv=tuple(command))
    if "serverUrl" in item:
        return ClientRule("deny", url=str(item["serverUrl"]))
    return ClientRule("deny", server=str(item.get("serverName", "")))


def _read_cursor(found: ClientRules, location: ConfigLocation, project: str) -> None:
    usual = f"{locations.home()}/.cursor"
    moved = os.environ.get("CURSOR_CONFIG_DIR") or f"{locations.config_home()}/cursor"
    for folder in (usual, moved):
        found.rules += _cursor_rules(load(f"{folder}/cli-config.json"))
    found.rules += _of_project(
        _cursor_rules(load(f"{project}/.cursor/cli.json")), project, location
    )
    for file in sorted(Path(usual).glob("projects/*/mcp-disabled.json")):
        # The file is a bare list, and `parse` takes only an object.
        document = parse('{"off": ' + read(str(file)).text + "}", str(file))
        for name in strings_at([document], "off"):
            found.rules.append(ClientRule("deny", server=name, condition=f"in {file.parent.name}"))


def _vscode_rules(settings: Document) -> Iterator[ClientRule]:
    """The tools, each as SERVER/TOOL, that may never be approved in advance."""
    for name, is_eligible in members_at(settings, "chat.tools.eligibleForAutoApproval").items():
        server, _, tool = name.rpartition("/")
        if server and not is_eligible:
            yield ClientRule("ask", tool, server)


def _cursor_rules(settings: Document) -> Iterator[ClientRule]:
    for rule in strings_at([settings], "permissions", "deny"):
        if rule.startswith("Mcp("):
            names = rule.removeprefix("Mcp(").removesuffix(")").replace(",", ":")
            server, _, tool = names.partition(":")
            yield ClientRule("deny", tool.strip() or "*", server.strip())


def _read_gemini(found: ClientRules, location: ConfigLocation, project: str) -> None:
    folders = locations.gemini_folder(), GEMINI_SYSTEM_FOLDER
    general = [load(f"{folder}/settings.json") for folder in folders]
    in_project = load(f"{project}/.gemini/settings.json")
    policies = [f"{locations.gemini_folder()}/policies", *strings_at(general, "policyPaths")]
    found.rules += _gemini_policies(policies)
    found.rules += _gemini_settings(general)
    found.rules += _of_project(_gemini_settings([in_project]), project, location)
    policies = [f"{GEMINI_SYSTEM_FOLDER}/policies", *strings_at(general, "adminPolicyPaths")]
    found.rules += _gemini_policies(policies)
    states = load(f"{locations.gemini_folder()}/mcp-server-enablement.json")
    off = [name for name in states if lookup(states, name, "enabled") is False]
    found.rules += [ClientRule("deny", server=name) for name in off]
    if allowed := strings_at([*general, in_project], "mcp", "allowed"):
        found.allowed = [ClientRule("allow", server=name) for name in allowed]
    found.call_timeout = 600


def _gemini_settings(settings: list[Document]) -> Iterator[ClientRule]:
    for name in strings_at(settings, "mcp", "excluded"):
        yield ClientRule("deny", server=name)
    for name in strings_at(settings, "tools", "confirmationRequired"):
        yield ClientRule("ask", name)
    for name in (*strings_at(settings, "tools", "exclude"), *strings_at(settings, "excludeTools")):
        if name.startswith("mcp_"):
            yield ClientRule("deny", name)
        elif not _GEMINI_OWN_TOOL.fullmatch(name):
            server, _, tool = name.rpartition("__")
            yield ClientRule("deny", tool, server or "*")


def _gemini_policies(paths: list[str]) -> Iterator[ClientRule]:
    """The rules in these policy files and folders, with the strongest last."""
    files = []
    for path in map(os.path.expanduser, paths):
        files += [path] if os.path.isfile(path) else glob.glob(f"{glob.escape(path)}/*.toml")
    tables = tables_at(map(load, sorted(files)), "rule")
    for table in sorted(tables, key=lambda table: _seconds(table.get("priority"))):
        action = _GEMINI_ACTIONS.get(str(table.get("decision")), "deny")
        keys = [key[:40] for key in table if key not in _GEMINI_PLAIN_KEYS]
        condition = f"by its {keys[0]}" if keys else ""
        server = str(table["mcpName"]) if "mcpName" in table else None
        for tool in strings_at([table], "toolName") or [str(table.get("toolName", "*"))]:
            yield ClientRule(
                action, tool.removeprefix(f"mcp_{server}_"), server, condition=condition
            )


def _read_settings_files(
    found: ClientRules, location: ConfigLocation, document: Document, project: str
) -> None:
    """Read opencode or Zed, which keep their rules in any of the files that may have servers."""
    rules_in = _opencode_rules if location.client == "opencode" else _zed_rules
    found.call_timeout = 60
    files = [file for group in locations.user_files(location.client) for file in reversed(group)]
    in_project = [f"{project}/{name}" for name in locations.PROJECT_FILES[location.client]]
    for file in dict.fromkeys([*files, *in_project, location.file]):
        settings = document if file == location.file else load(file)
        if file in in_project:
            found.rules += _of_project(rules_in(settings), project, location)
        else:
            found.rules += rules_in(settings)
        found.call_timeout = max(
            found.call_timeout,
            _seconds(lookup(settings, "experimental", "mcp_timeout")),
            _seconds(settings.get("context_server_timeout")) * 1000,
        )


def _opencode_rules(settings: object, condition: str = "") -> Iterator[ClientRule]:
    """The rules of a file, or of one agent in it. The last that matches a tool decides."""
    for tool, is_on in members_at(settings, "tools").items():
        yield ClientRule("allow" if is_on else "deny", tool, condition=condition)
    written = [(tool, "*", how) for tool, how in members_at(settings, "permission").items()]
    for rule in tables_at([settings], "permissions"):
        written.append((str(rule.get("action")), rule.get("resource", "*"), rule.get("effect")))
    for tool, resource, how in written:
        # A server's tool has no resource, so only the rule for every resource applies to it.
        action = lookup(how, "*") if isinstance(how, dict) else how
        if resource == "*" and action in ("allow", "ask", "deny"):
            yield ClientRule(action, tool, condition=condition)
    if not condition:
        for key in ("agent", "agents", "mode"):
            for name, agent in members_at(settings, key).items():
                yield from _opencode_rules(agent, f"for the agent {name[:40]}")


def _zed_rules(settings: object) -> Iterator[ClientRule]:
    for name, rule in members_at(settings, "agent", "tool_permissions", "tools").items():
        action = _ZED_ACTIONS.get(str(lookup(rule, "default")))
        if action and name.startswith("mcp:"):
            server, _, tool = name.removeprefix("mcp:").partition(":")
            yield ClientRule(action, tool or "*", server)
    for name, profile in members_at(settings, "agent", "profiles").items():
        for server, chosen in members_at(profile, "context_servers").items():
            off = [tool for tool, is_on in members_at(chosen, "tools").items() if not is_on]
            # Such a profile has only the tools that it names, and it does not name plugsup's.
            if not lookup(profile, "enable_all_context_servers"):
                off.append("*")
            for tool in off:
                yield ClientRule("deny", tool, server, condition=f"in the profile {name[:40]}")
