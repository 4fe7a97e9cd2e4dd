"""Put plugsup's entry in place of a client's servers, and keep a backup."""

import os
import stat
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from supervisor.durable import ensure_state_folder, write_atomically
from supervisor.importer import codex_toml, documents, jsonc
from supervisor.importer.documents import lookup
from supervisor.importer.locations import ConfigLocation
from supervisor.importer.plugsup_entry import ENTRY_NAME, has_serving_entry
from supervisor.importer.server_tables import ServerTable, read_file
from supervisor.importer.values import CannotImportError
from supervisor.store import state_path

BACKUPS_FOLDER = "backups"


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
        new = {} if has_serving_entry(entries, location) else {ENTRY_NAME: edit.entry}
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
