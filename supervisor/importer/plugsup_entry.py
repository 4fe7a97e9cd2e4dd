"""Make and recognise the entry that runs plugsup in a client's file."""

import json
import os
import re
import shutil
import sys
from collections.abc import Mapping
from typing import Any

import tomlkit

from supervisor.importer.documents import lookup, strings_at
from supervisor.importer.launchers import program_of
from supervisor.importer.locations import ConfigLocation
from supervisor.importer.server_tables import ServerTable
from supervisor.importer.values import CannotImportError
from supervisor.store import state_path

ENTRY_NAME = "plugsup"

_AS_MODULE = ["-m", "supervisor"]


def make_plugsup_entry(
    location: ConfigLocation, connect: bool, config: str | None
) -> dict[str, Any]:
    """Make the entry. In a project's file, which is shared, it does not name plugsup's path."""
    command, args = ENTRY_NAME, ["connect"] if connect else ["serve"]
    if location.scope != "project":
        # A desktop client seldom has the shell's PATH.
        was_run_by_name = os.path.basename(sys.argv[0]) == ENTRY_NAME
        if program := sys.argv[0] if was_run_by_name else shutil.which(ENTRY_NAME):
            command = os.path.abspath(program)
    if config and not connect:
        args += ["--config", os.path.abspath(config)]
    entry: dict[str, Any] = {"type": "stdio"} if location.client == "vscode" else {}
    entry |= {"command": command, "args": args}
    if os.environ.get("PLUGSUP_HOME"):
        entry["env"] = {"PLUGSUP_HOME": state_path()}
    return entry


def plugsup_arguments(entry: object) -> list[str] | None:
    """The arguments that follow `plugsup` in this entry, or None if it runs something else."""
    words = [str(lookup(entry, "command")), *strings_at([entry], "args")]
    for position, word in enumerate(words):
        rest = words[position + 1 :]
        is_ours = program_of(word) == ENTRY_NAME or words[position - 1 : position + 1] == _AS_MODULE
        if is_ours and (position == 0 or rest[:1] in (["serve"], ["connect"])):
            return rest
    return None


def entry_text(table: ServerTable, entry: Mapping[str, Any]) -> str:
    """The entry in its file's format, for the user to paste."""
    nested: Any = {ENTRY_NAME: entry}
    for key in reversed(table.path):
        nested = {key: nested}
    if table.location.client == "codex":
        return tomlkit.dumps(nested).strip()
    return json.dumps(nested, ensure_ascii=False)


def has_serving_entry(entries: dict[str, Any], location: ConfigLocation) -> bool:
    """Whether one of these entries offers the installed plugins already.

    Raises CannotImportError if none does, but one has the name that plugsup's would get.
    """
    for entry in entries.values():
        is_off = lookup(entry, "disabled") or lookup(entry, "enabled") is False
        # In a stranger's project, anything may call itself ./plugsup.
        is_doubtful = location.is_untrusted and lookup(entry, "command") != ENTRY_NAME
        if not (is_off or is_doubtful) and (words := plugsup_arguments(entry)):
            line = " ".join(word.replace(" ", "") for word in words)
            if re.sub(r" --[\w-]+[= ]\S+", "", line) in ("serve", "connect"):
                return True
    if ENTRY_NAME in entries:
        message = f"the entry {ENTRY_NAME} of {location.file} does not serve the installed plugins"
        raise CannotImportError(f"{message}. Rename it, and import again")
    return False
