"""Put plugsup's entry in place of a client's servers, and keep a backup."""

import os
import stat
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from supervisor.durable import ensure_state_folder, write_atomically
from supervisor.importer import codex_toml, documents, jsonc
from supervisor.importer.documents import lookup
from supervisor.importer.locations import ConfigLocation
from supervisor.importer.plugsup_entry import ENTRY_NAME, has_serving_entry
from supervisor.importer.server_tables import ServerTable, read_file
from supervisor.importer.values import CannotImportError
from supervisor.store import state_path

BACKUPS = "backups"


def rewrite_file(changes: Sequence[tuple[ServerTable, list[str], dict[str, Any]]]) -> str:
    """In tables of one file, replace these names by this entry. Return the backup's path."""
    source = changes[0][0].source
    # Again: the client may have written to it while packages were fetched.
    before = read_file(source)
    text = before.text
    expected = documents.parse(text, source.file)
    for table, names, entry in changes:
        entries = lookup(expected, *table.path)
        if any(lookup(entries, name) != table.entries[name] for name in names):
            raise CannotImportError(f"{source.file} has changed meanwhile. Import it again")
        for name in names:
            del entries[name]
        new = {} if has_serving_entry(entries, source) else {ENTRY_NAME: entry}
        entries |= new
        if source.client == "codex":
            text = codex_toml.replace(text, names, new, expected)
        else:
            text = jsonc.replace(text, table.path, names, new)
    if documents.parse(text, source.file) != expected:
        raise CannotImportError(
            f"the layout of {source.file} cannot be edited safely. Edit it by hand"
        )
    real = os.path.realpath(source.file)
    try:
        backup = _back_up(source, before.content)
        if read_file(source) != before:
            raise CannotImportError(f"{source.file} has changed meanwhile. Import it again")
        write_atomically(real, text.encode(before.encoding), stat.S_IMODE(os.stat(real).st_mode))
    except OSError as fault:
        raise CannotImportError(
            f"{source.file} was not rewritten: {fault.strerror or fault}"
        ) from None
    return backup


def _back_up(source: ConfigLocation, content: bytes) -> str:
    """It has the credentials, so it goes where neither git nor a plugin finds it."""
    prefix = f"{source.client or 'file'}-{time.strftime('%Y%m%d-%H%M%S')}-"
    suffix = "-" + os.path.basename(source.file)[-100:].lstrip(".")
    fd, path = tempfile.mkstemp(suffix, prefix, ensure_state_folder(state_path(), BACKUPS))
    with open(fd, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(fd)
    return path
