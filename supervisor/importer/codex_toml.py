"""Edit the servers in Codex's TOML file, and keep its comments and line ends. No I/O."""

import tomllib
from contextlib import suppress
from typing import Any

import tomlkit

from supervisor.importer.documents import lookup


def replace_servers(text: str, names: list[str], new: dict[str, Any], expected: object) -> str:
    """Remove the servers `names`, and add `new`. `expected` is what the result should parse to.

    Returns the text unchanged if it cannot be edited.
    """
    added = "\n" + tomlkit.dumps({"mcp_servers": new}) if new else ""
    unix_text = text.replace("\r\n", "\n")
    edited = (_without_tables(unix_text, names).rstrip("\n") + "\n" + added).lstrip("\n")
    with suppress(tomllib.TOMLDecodeError):
        if tomllib.loads(edited) == expected:
            return edited.replace("\n", "\r\n") if "\r\n" in text else edited
    # The servers are inline tables or dotted keys.
    try:
        document: Any = tomlkit.parse(unix_text)
        document["mcp_servers"].update(new)
        for name in names:
            del document["mcp_servers"][name]
    except (ValueError, tomlkit.exceptions.TOMLKitError):
        return text
    return tomlkit.dumps(document).replace("\n", "\r\n" if "\r\n" in text else "\n")


def _without_tables(text: str, names: list[str]) -> str:
    """Cut the tables of these servers out, line by line.

    tomlkit would also remove the comments at a table's end, which belong to the next table.
    """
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
                servers = lookup(tomllib.loads(line), "mcp_servers")
                is_header = True
                is_cut = isinstance(servers, dict) and bool(servers.keys() & names)
        if not is_cut or (is_header and any(comments)):
            kept += comments
        if not is_cut:
            kept.append(line)
        comments = []
    return "\n".join(kept + comments)
