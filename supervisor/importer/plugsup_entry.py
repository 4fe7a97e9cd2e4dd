"""The entry that stands for plugsup in a client's file."""

import json
import os
import re
import shutil
import sys
from collections.abc import Mapping
from typing import Any

import tomlkit

from supervisor.importer import documents
from supervisor.importer.documents import lookup
from supervisor.importer.launchers import program_of
from supervisor.importer.locations import ConfigLocation
from supervisor.importer.server_tables import ServerTable
from supervisor.importer.values import CannotImportError
from supervisor.store import state_path

ENTRY_NAME = "plugsup"

_AS_MODULE = ["-m", "supervisor"]


def make_plugsup_entry(source: ConfigLocation, connect: bool, config: str | None) -> dict[str, Any]:
    """A project's file is shared, so it names nothing of this machine that it can do without."""
    command, args = ENTRY_NAME, ["connect"] if connect else ["serve"]
    if source.scope != "project":
        # A desktop client seldom has the shell's PATH.
        ran = (
            sys.argv[0] if os.path.basename(sys.argv[0]) == ENTRY_NAME else shutil.which(ENTRY_NAME)
        )
        command = os.path.abspath(ran) if ran else ENTRY_NAME
    args += ["--config", os.path.abspath(config)] if config and not connect else []
    entry: dict[str, Any] = {"type": "stdio"} if source.client == "vscode" else {}
    entry |= {"command": command, "args": args}
    if os.environ.get("PLUGSUP_HOME"):
        entry["env"] = {"PLUGSUP_HOME": state_path()}
    return entry


def plugsup_arguments(entry: object) -> list[str] | None:
    """What follows `plugsup`, if that is what this entry runs."""
    words = [str(lookup(entry, "command")), *documents.strings_at([entry], "args")]
    for position, word in enumerate(words):
        rest = words[position + 1 :]
        is_ours = program_of(word) == ENTRY_NAME or words[position - 1 : position + 1] == _AS_MODULE
        if is_ours and (position == 0 or rest[:1] in (["serve"], ["connect"])):
            return rest
    return None


def entry_text(table: ServerTable, entry: Mapping[str, Any]) -> str:
    nested: Any = {ENTRY_NAME: entry}
    for key in reversed(table.path):
        nested = {key: nested}
    if table.source.client == "codex":
        return tomlkit.dumps(nested).strip()
    return json.dumps(nested, ensure_ascii=False)


def has_serving_entry(entries: dict[str, Any], source: ConfigLocation) -> bool:
    """Whether an entry that is there already offers the installed plugins."""
    for entry in entries.values():
        is_off = lookup(entry, "disabled") or lookup(entry, "enabled") is False
        # In a stranger's project, anything may call itself ./plugsup.
        is_doubtful = source.foreign and lookup(entry, "command") != ENTRY_NAME
        if not (is_off or is_doubtful) and (words := plugsup_arguments(entry)):
            options = re.sub(r" --[\w-]+[= ]\S+", "", " ".join(w.replace(" ", "") for w in words))
            if options in ("serve", "connect"):
                return True
    if ENTRY_NAME in entries:
        message = f"the entry {ENTRY_NAME} of {source.file} does not serve the installed plugins"
        raise CannotImportError(f"{message}. Rename it, and import again")
    return False
