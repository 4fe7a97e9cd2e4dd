"""Edit the servers in Codex's TOML file, and keep its comments and line ends. No I/O."""

import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import tomlkit

from supervisor.importer.documents import lookup


def replace_servers(
    text: str,
    names: Collection[str],
    new: Mapping[str, Any],
    expected: dict[str, Any],
    source: str = "",
) -> str:
    """Remove the servers `names`, and add `new`. `expected` is what the result should parse to.

    If the text `source` has tables for the new ones, those are used as they are written. Returns
    the text unchanged if it cannot be edited.
    """
    line_end = "\r\n" if "\r\n" in text else "\n"
    unix_text = text.replace("\r\n", "\n")
    kept, _ = _cut_tables(unix_text, names)
    _, as_written = _cut_tables(source.replace("\r\n", "\n"), new)
    for added in (as_written, tomlkit.dumps({"mcp_servers": new}) if new else ""):
        edited = "\n\n".join(part.strip("\n") for part in (kept, added) if part.strip()) + "\n"
        if means(edited, expected):
            return edited.replace("\n", line_end)
    # The servers are inline tables or dotted keys.
    try:
        document: Any = tomlkit.parse(unix_text)
        document["mcp_servers"].update(new)
        for name in set(names) - new.keys():
            del document["mcp_servers"][name]
    except (ValueError, tomlkit.exceptions.TOMLKitError):
        return text
    return tomlkit.dumps(document).replace("\n", line_end)


def means(text: str, expected: dict[str, Any]) -> bool:
    """Whether the text parses to `expected`. A table with no servers may be left out."""
    with suppress(tomllib.TOMLDecodeError):
        return {"mcp_servers": {}} | tomllib.loads(text) == expected
    return False


def _cut_tables(text: str, names: Collection[str]) -> tuple[str, str]:
    """Cut the tables of these servers out, line by line. Return the rest, and those tables.

    tomlkit would also remove the comments at a table's end, which belong to the next table.
    """
    kept: list[str] = []
    cut: list[str] = []
    comments: list[str] = []
    is_cut = False
    for line in text.split("\n"):
        if not line.strip() or line.lstrip().startswith("#"):
            comments.append(line)
            continue
        is_header = False
        with suppress(tomllib.TOMLDecodeError):
            if line.lstrip().startswith("["):
                servers = lookup(tomllib.loads(line), "mcp_servers")
                is_header = True
                is_cut = isinstance(servers, dict) and bool(servers.keys() & names)
        (kept if not is_cut or (is_header and any(comments)) else cut).extend(comments)
        (cut if is_cut else kept).append(line)
        comments = []
    return "\n".join(kept + comments), "\n".join(cut)
