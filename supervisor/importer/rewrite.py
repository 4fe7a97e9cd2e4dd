"""Make plugsup's entry for a client's file, and put it in place of the servers, with a backup."""

import json
import os
import re
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

import tomlkit
from msgspec import Struct

from supervisor.durable import ensure_state_folder, write_atomically
from supervisor.importer import codex_toml, documents, jsonc
from supervisor.importer.documents import lookup, strings_at
from supervisor.importer.launchers import program_of
from supervisor.importer.locations import ConfigLocation
from supervisor.importer.server_tables import ServerTable, read_file
from supervisor.importer.values import CannotImportError
from supervisor.store import state_path

ENTRY_NAME = "plugsup"
BACKUPS_FOLDER = "backups"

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


def _has_serving_entry(entries: dict[str, Any], location: ConfigLocation) -> bool:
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


class TableEdit(Struct, frozen=True):
    """Replace the servers `names` of a table by plugsup's `entry`."""

    table: ServerTable
    names: list[str]
    entry: dict[str, Any]


def rewrite_file(edits: Sequence[TableEdit]) -> str:
    """Apply the edits, which are all of one file, and return the path of its backup."""
    location = edits[0].table.location
    changed = CannotImportError(f"{location.file} has changed meanwhile. Import it again")
    # Read again: the client may have written to it while packages were fetched.
    before = read_file(location)
    text = before.text
    expected = documents.parse(text, location.file)
    for edit in edits:
        table, names = edit.table, edit.names
        entries = lookup(expected, *table.path)
        if any(lookup(entries, name) != table.entries[name] for name in names):
            raise changed
        for name in names:
            del entries[name]
        new = {} if _has_serving_entry(entries, location) else {ENTRY_NAME: edit.entry}
        entries |= new
        if location.client == "codex":
            text = codex_toml.replace_servers(text, names, new, expected)
        else:
            text = jsonc.replace(text, table.path, names, new)
    if documents.parse(text, location.file) != expected:
        raise CannotImportError(f"{location.file} cannot be edited safely. Edit it by hand")
    real = os.path.realpath(location.file)
    try:
        backup = _back_up(location, before.content)
        if read_file(location) != before:
            raise changed
        write_atomically(real, text.encode(before.encoding), stat.S_IMODE(os.stat(real).st_mode))
    except OSError as error:
        reason = error.strerror or error
        raise CannotImportError(f"{location.file} was not rewritten: {reason}") from None
    return backup


def _back_up(location: ConfigLocation, content: bytes) -> str:
    """Save the old file where neither git nor a plugin finds it, since it has the credentials."""
    prefix = f"{location.client or 'file'}-{time.strftime('%Y%m%d-%H%M%S')}-"
    suffix = "-" + os.path.basename(location.file)[-100:].lstrip(".")
    fd, path = tempfile.mkstemp(suffix, prefix, ensure_state_folder(state_path(), BACKUPS_FOLDER))
    with open(fd, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(fd)
    return path
