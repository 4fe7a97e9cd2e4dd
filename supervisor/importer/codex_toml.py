"""Edits of the servers in Codex's file that keep its comments and line ends. Pure."""

import tomllib
from contextlib import suppress
from typing import Any

import tomlkit

from supervisor.importer.documents import lookup


def replace(text: str, names: list[str], new: dict[str, Any], expected: object) -> str:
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
                servers = lookup(tomllib.loads(line), "mcp_servers")
                is_cut, is_header = isinstance(servers, dict) and bool(servers.keys() & names), True
        if not is_cut or (is_header and any(comments)):
            kept += comments
        kept += [] if is_cut else [line]
        comments = []
    return "\n".join(kept + comments)
