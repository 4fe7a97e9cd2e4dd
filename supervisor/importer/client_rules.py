"""What Claude Code and Gemini CLI say about a server outside its entry."""

import os
import re
from fnmatch import fnmatchcase
from typing import Any

from supervisor.importer.documents import MAX_USER_FILE_BYTES, load, lookup, strings_at
from supervisor.importer.locations import ConfigLocation, claude_file, claude_folder, gemini_folder
from supervisor.importer.values import CannotImportError

# Each rule is compiled as a pattern, and tried on each server.
MAX_RULES, MAX_RULE = 2000, 300


class ClientRules:
    """Raises `CannotImportError` for a file that it cannot read: a rule in it would be lost."""

    def __init__(self, source: ConfigLocation, document: dict[str, Any], here: str) -> None:
        project = source.project or here
        self._off: list[str] = []
        self._only: list[str] = []
        self._rules: dict[str, list[str]] = {"deny": [], "ask": []}
        if source.client == "claude-code":
            files = [f"{project}/.claude/settings{kind}.json" for kind in ("", ".local")]
            settings = [load(file) for file in (f"{claude_folder()}/settings.json", *files)]
            own = (
                document
                if source.file == claude_file()
                else load(claude_file(), MAX_USER_FILE_BYTES)
            )
            settings.append(lookup(own, "projects", project))
            self._off = strings_at(settings, "disabledMcpServers")
            self._off += strings_at(settings, "disabledMcpjsonServers") * (
                source.scope == "project"
            )
            for key, rules in self._rules.items():
                rules += [
                    r for r in strings_at(settings, "permissions", key) if r.startswith("mcp__")
                ]
                if len(rules) > MAX_RULES or any(len(rule) > MAX_RULE for rule in rules):
                    message = f"the MCP rules in Claude Code's permissions.{key} are too many"
                    raise CannotImportError(
                        f"{message} or too long. See {project}/.claude and your own"
                    )
        elif source.client == "gemini":
            settings = [document, load(os.path.join(gemini_folder(), "settings.json"))]
            self._off = strings_at(settings, "mcp", "excluded")
            self._only = strings_at(settings, "mcp", "allowed")
            states = load(os.path.join(gemini_folder(), "mcp-server-enablement.json"))
            self._off += [name for name in states if lookup(states, name, "enabled") is False]

    def is_off(self, name: str) -> bool:
        if self._only and name.lower() not in map(str.lower, self._only):
            return True
        return name.lower() in map(str.lower, self._off) or "*" in self.tools("deny", name)

    def tools(self, ruling: str, name: str) -> list[str]:
        """Claude Code's rules name the server, so they stop matching once plugsup serves it."""
        found = []
        for rule in self._rules[ruling]:
            server, _, tool = rule.removeprefix("mcp__").partition("__")
            if fnmatchcase(re.sub(r"[^\w-]", "_", name, flags=re.A), server):
                found.append(tool or "*")
        return found
