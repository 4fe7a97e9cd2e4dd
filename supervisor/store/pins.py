"""Pinned tools: the definitions that the user trusts, and those withheld until they are trusted.

Each plugin has two files in the state folder. Both hold
{"version": 1, "root": ..., "servers": {server: {tool: definition}}}.

    pins/<digest of its storage key>.json            the trusted definitions
    pins/<digest of its storage key>.withheld.json   those that differed when they were last listed
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import msgspec
from msgspec import Raw, Struct

from supervisor.durable import ensure_state_folder, locked, name_digest, write_atomically
from supervisor.versioned import FormatError, read_versioned

FORMAT = 1

# By server and tool. Decoded into objects, a hostile list would take a hundred times the memory.
Definitions: TypeAlias = dict[str, dict[str, Raw]]


class _PinFile(Struct):
    """The content of either file. `root` is only there for a person who reads it."""

    version: int
    root: str = ""
    servers: Definitions = {}


class ToolChange(Struct, frozen=True):
    """A tool whose offered definition differs from the trusted one, which is None if it is new."""

    server: str
    tool: str
    trusted: Raw | None
    offered: Raw


class PinFiles:
    """The pins of one plugin, filed under its `Config.storage_key`.

    That key is the path as the config has it: if a symlink gets a new target the grants still
    apply, and so must the pins.
    """

    def __init__(self, state: str, storage_key: str) -> None:
        self._state = state
        self._storage_key = storage_key
        stem = os.path.join(state, "pins", name_digest(storage_key))
        self._trusted, self._withheld = f"{stem}.json", f"{stem}.withheld.json"
        # Trust on first use is per plugin. Per server, an update could just rename its server.
        self._is_first_use = not os.path.lexists(self._trusted)

    def review(self, server: str, definitions: Mapping[str, Raw]) -> frozenset[str]:
        """Record and return the names of the new or changed tools. On first use, trust all."""
        with locked(self._state, "pins.lock"):
            trusted, withheld = _read(self._trusted), _read(self._withheld)
            if self._is_first_use and server not in trusted:
                trusted[server] = dict(definitions)
                self._write(self._trusted, trusted)
            pinned = trusted.get(server, {})
            changed = {
                name: raw for name, raw in definitions.items() if _differ(pinned.get(name), raw)
            }
            if changed != withheld.get(server, {}):
                self._write(self._withheld, {**withheld, server: changed})
        return frozenset(changed)

    def version(self) -> object:
        """A value that changes whenever the trusted definitions do."""
        try:
            status = os.stat(self._trusted)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def changes(self) -> list[ToolChange]:
        """The withheld tools that still differ from what is trusted."""
        trusted = _read(self._trusted)
        withheld = (
            ToolChange(server, tool, trusted.get(server, {}).get(tool), offered)
            for server, tools in sorted(_read(self._withheld).items())
            for tool, offered in sorted(tools.items())
        )
        return [change for change in withheld if _differ(change.trusted, change.offered)]

    def accept(self, changes: list[ToolChange]) -> None:
        """Trust exactly what the user was shown, whatever the plugin has offered since."""
        with locked(self._state, "pins.lock"):
            trusted = _read(self._trusted)
            for change in changes:
                trusted.setdefault(change.server, {})[change.tool] = change.offered
            self._write(self._trusted, trusted)

    def forget(self) -> None:
        with locked(self._state, "pins.lock"):
            Path(self._withheld).unlink(missing_ok=True)
            Path(self._trusted).unlink(missing_ok=True)

    def _write(self, path: str, servers: Definitions) -> None:
        ensure_state_folder(self._state, "pins")
        root = self._storage_key.encode(errors="backslashreplace").decode()
        write_atomically(path, msgspec.json.encode(_PinFile(FORMAT, root, servers)))


def _differ(trusted: Raw | None, offered: Raw) -> bool:
    """Whether two definitions differ in more than the order of their keys."""
    if trusted is None:
        return True
    return trusted != offered and msgspec.json.decode(trusted) != msgspec.json.decode(offered)


def _read(path: str) -> Definitions:
    try:
        return read_versioned(path, _PinFile, FORMAT, remedy="Delete it to begin afresh").servers
    except FileNotFoundError:
        return {}
    except FormatError as error:
        raise OSError(str(error)) from None
