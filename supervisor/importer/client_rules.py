"""Read what Claude Code and Gemini CLI say about a server outside its own entry."""

import os
import re
from fnmatch import fnmatchcase
from typing import Any

from supervisor.importer.documents import MAX_USER_FILE_BYTES, load, lookup, strings_at
from supervisor.importer.locations import ConfigLocation, claude_file, claude_folder, gemini_folder
from supervisor.importer.values import CannotImportError

# Each rule is compiled as a pattern, and tried on each server.
MAX_RULES, MAX_RULE_LENGTH = 2000, 300


class ClientRules:
    """The servers that a client has disabled, and the tools that it denies or asks about.

    Raises `CannotImportError` for a settings file that it cannot read: a rule in it would be lost.
    """

    def __init__(self, location: ConfigLocation, document: dict[str, Any], here: str) -> None:
        self._disabled: list[str] = []
        self._allowed: list[str] = []
        self._rules: dict[str, list[str]] = {"deny": [], "ask": []}
        if location.client == "claude-code":
            if location.file != claude_file():
                document = load(claude_file(), MAX_USER_FILE_BYTES)
            self._read_claude(document, location.project or here, location.scope)
        elif location.client == "gemini":
            settings = [document, load(os.path.join(gemini_folder(), "settings.json"))]
            self._disabled = strings_at(settings, "mcp", "excluded")
            self._allowed = strings_at(settings, "mcp", "allowed")
            states = load(os.path.join(gemini_folder(), "mcp-server-enablement.json"))
            self._disabled += [name for name in states if lookup(states, name, "enabled") is False]

    def is_disabled(self, name: str) -> bool:
        if self._allowed and name.lower() not in map(str.lower, self._allowed):
            return True
        return name.lower() in map(str.lower, self._disabled) or "*" in self.tools("deny", name)

    def tools(self, kind: str, name: str) -> list[str]:
        """The tool patterns of Claude Code's "deny" or "ask" rules for the server `name`.

        Those rules name the server, so they stop matching once plugsup serves it.
        """
        patterns = []
        for rule in self._rules[kind]:
            server, _, tool = rule.removeprefix("mcp__").partition("__")
            if fnmatchcase(re.sub(r"[^\w-]", "_", name, flags=re.A), server):
                patterns.append(tool or "*")
        return patterns

    def _read_claude(self, user_document: dict[str, Any], project: str, scope: str) -> None:
        files = [f"{project}/.claude/settings{kind}.json" for kind in ("", ".local")]
        settings = [load(file) for file in (f"{claude_folder()}/settings.json", *files)]
        settings.append(lookup(user_document, "projects", project))
        self._disabled = strings_at(settings, "disabledMcpServers")
        if scope == "project":
            self._disabled += strings_at(settings, "disabledMcpjsonServers")
        for kind, rules in self._rules.items():
            rules += [r for r in strings_at(settings, "permissions", kind) if r.startswith("mcp__")]
            if len(rules) > MAX_RULES or any(len(rule) > MAX_RULE_LENGTH for rule in rules):
                raise CannotImportError(
                    f"the MCP rules in Claude Code's permissions.{kind} are too many or too long."
                    f" See the settings in {project}/.claude, and your own"
                )
