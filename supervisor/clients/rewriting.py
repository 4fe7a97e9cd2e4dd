"""The entry that stands for plugsup in a client's file, and putting it in place of the others."""

import json
import os
import re
import shutil
import stat
import sys
import tempfile
import time
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import tomlkit

from supervisor.clients import documents, jsonc
from supervisor.clients.documents import at
from supervisor.clients.reading import Table, read_file
from supervisor.clients.sources import Source
from supervisor.clients.unwrapping import program_of
from supervisor.clients.values import UnfitError
from supervisor.durable import state_folder, write_atomically
from supervisor.store import state_path

NAME = "plugsup"
BACKUPS = "backups"

_AS_MODULE = ["-m", "supervisor"]


def own_entry(source: Source, connect: bool, config: str | None) -> dict[str, Any]:
    """A project's file is shared, so it names nothing of this machine that it can do without."""
    command, args = NAME, ["connect"] if connect else ["serve"]
    if source.scope != "project":
        # A desktop client seldom has the shell's PATH.
        ran = sys.argv[0] if os.path.basename(sys.argv[0]) == NAME else shutil.which(NAME)
        command = os.path.abspath(ran) if ran else NAME
    args += ["--config", os.path.abspath(config)] if config and not connect else []
    entry: dict[str, Any] = {"type": "stdio"} if source.client == "vscode" else {}
    entry |= {"command": command, "args": args}
    if os.environ.get("PLUGSUP_HOME"):
        entry["env"] = {"PLUGSUP_HOME": state_path()}
    return entry


def own_arguments(entry: object) -> list[str] | None:
    """What follows `plugsup`, if that is what this entry runs."""
    words = [str(at(entry, "command")), *documents.strings([entry], "args")]
    for position, word in enumerate(words):
        rest = words[position + 1 :]
        is_ours = program_of(word) == NAME or words[position - 1 : position + 1] == _AS_MODULE
        if is_ours and (position == 0 or rest[:1] in (["serve"], ["connect"])):
            return rest
    return None


def entry_text(table: Table, entry: Mapping[str, Any]) -> str:
    nested: Any = {NAME: entry}
    for key in reversed(table.path):
        nested = {key: nested}
    if table.source.client == "codex":
        return tomlkit.dumps(nested).strip()
    return json.dumps(nested, ensure_ascii=False)


def rewrite(changes: Sequence[tuple[Table, list[str], dict[str, Any]]]) -> str:
    """In tables of one file, replace these names by this entry. Return the backup's path."""
    source = changes[0][0].source
    # Again: the client may have written to it while packages were fetched.
    before = read_file(source)
    text = before.text
    expected = documents.parse(text, source.file)
    for table, names, entry in changes:
        entries = at(expected, *table.path)
        if any(at(entries, name) != table.entries[name] for name in names):
            raise UnfitError(f"{source.file} has changed meanwhile. Import it again")
        for name in names:
            del entries[name]
        new = {} if _is_served(entries, source) else {NAME: entry}
        entries |= new
        if source.client == "codex":
            text = _replace_in_toml(text, names, new, expected)
        else:
            text = jsonc.replace(text, table.path, names, new)
    if documents.parse(text, source.file) != expected:
        raise UnfitError(f"the layout of {source.file} cannot be edited safely. Edit it by hand")
    real = os.path.realpath(source.file)
    try:
        backup = _back_up(source, before.content)
        if read_file(source) != before:
            raise UnfitError(f"{source.file} has changed meanwhile. Import it again")
        write_atomically(real, text.encode(before.encoding), stat.S_IMODE(os.stat(real).st_mode))
    except OSError as fault:
        raise UnfitError(f"{source.file} was not rewritten: {fault.strerror or fault}") from None
    return backup


def _is_served(entries: dict[str, Any], source: Source) -> bool:
    """Whether an entry that is there already offers the installed plugins."""
    for entry in entries.values():
        is_off = at(entry, "disabled") or at(entry, "enabled") is False
        # In a stranger's project, anything may call itself ./plugsup.
        is_doubtful = source.foreign and at(entry, "command") != NAME
        if not (is_off or is_doubtful) and (words := own_arguments(entry)):
            options = re.sub(r" --[\w-]+[= ]\S+", "", " ".join(w.replace(" ", "") for w in words))
            if options in ("serve", "connect"):
                return True
    if NAME in entries:
        message = f"the entry {NAME} of {source.file} does not serve the installed plugins"
        raise UnfitError(f"{message}. Rename it, and import again")
    return False


def _back_up(source: Source, content: bytes) -> str:
    """It has the credentials, so it goes where neither git nor a plugin finds it."""
    prefix = f"{source.client or 'file'}-{time.strftime('%Y%m%d-%H%M%S')}-"
    suffix = "-" + os.path.basename(source.file)[-100:].lstrip(".")
    fd, path = tempfile.mkstemp(suffix, prefix, state_folder(state_path(), BACKUPS))
    with open(fd, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(fd)
    return path


def _replace_in_toml(text: str, names: list[str], new: dict[str, Any], expected: object) -> str:
    added = "\n" + tomlkit.dumps({"mcp_servers": new}) if new else ""
    plain = text.replace("\r\n", "\n")
    edited = (_without_tables(plain, names).rstrip("\n") + "\n" + added).lstrip("\n")
    with suppress(tomllib.TOMLDecodeError):
        if tomllib.loads(edited) == expected:
            return edited.replace("\n", "\r\n") if "\r\n" in text else edited
    # The servers are inline tables or dotted keys.
    try:
        document: Any = tomlkit.parse(plain)
        document["mcp_servers"].update(new)
        for name in names:
            del document["mcp_servers"][name]
    except (ValueError, tomlkit.exceptions.TOMLKitError):
        return text
    return tomlkit.dumps(document).replace("\n", "\r\n" if "\r\n" in text else "\n")


def _without_tables(text: str, names: list[str]) -> str:
    """tomlkit would take along the comments that end a table, and those head the next one."""
    kept: list[str] = []
    comments: list[str] = []
    is_cut = False
    for line in text.split("\n"):
        if not line.strip() or line.lstrip().startswith("#"):
            comments.append(line)
            continue
        is_header = False
        with suppress(tomllib.TOMLDecodeError):
            if line.lstrip().startswith("["):
                servers = at(tomllib.loads(line), "mcp_servers")
                is_cut, is_header = isinstance(servers, dict) and bool(servers.keys() & names), True
        if not is_cut or (is_header and any(comments)):
            kept += comments
        kept += [] if is_cut else [line]
        comments = []
    return "\n".join(kept + comments)
